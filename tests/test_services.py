import subprocess
import sys

import httpx
import psutil

from load.services import Nginx
from testbed.server import is_gone, wait_until
from tests.support.services import required


def test_nginx_proxies_again_after_a_kill(minio):
    site = f"server {{ listen LISTEN; location / {{ proxy_pass {minio.url}; }} }}"
    with required(), Nginx(site) as nginx:
        nginx.kill()
        nginx.start()
        assert httpx.get(f"{nginx.url}/minio/health/live", trust_env=False).status_code == 200


def test_a_service_dies_with_its_parent(redis, request):
    code = (
        "from load.services import Redis; print(Redis().start().process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=request.config.rootpath, **pipes
    ) as parent:
        service = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert wait_until(lambda: is_gone(service))
