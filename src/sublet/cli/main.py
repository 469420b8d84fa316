"""The commands that need the server's code. The client's `sublet` command adds them to its own."""

from sublet.cli import serving, storage
from sublet.cli.doctor import doctor
from sublet.cli.plan import plan
from sublet.cli.simulate import simulate
from sublet_client.cli.main import create_app

app = create_app()
for command in (
    *(serving.serve, doctor, simulate, plan),
    *(serving.gateway, serving.worker, serving.jobs),
    *(storage.migrate, storage.backup, storage.restore),
):
    app.command()(command)
app.add_typer(storage.admin_key_app, no_args_is_help=True)
