"""`make bench` saves what ran, keeps what did not, and writes the pages from that."""

import shutil
import sys
from argparse import Namespace
from xml.etree import ElementTree

import pytest

from load import bench
from load.page import results, suite, writer
from load.rig.rows import Row, compare, within


@pytest.fixture
def root(tmp_path):
    """The real pages, with no results."""
    shutil.copytree(results.ROOT / writer.FOLDER, tmp_path / writer.FOLDER)
    for page in writer.pages(results.ROOT):
        shutil.copyfile(page, tmp_path / page.relative_to(results.ROOT))
    return tmp_path


def save(root, name, *rows, cpu="One"):
    machine = results.Machine(cpu, cores=2, features=("AVX2",), memory_gib=8, is_virtual=False)
    where = {"date": "2030-01-02", "commit": "abc1234", "machine": machine}
    results.save(root, name, results.Result(command="", took_s=1, rows=list(rows), **where))


def pages(root):
    """The README, and all the benchmarks' pages as one text."""
    readme, *others = (page.read_text() for page in writer.pages(root))
    return ["".join(others), readme]


def test_a_target_bounds_the_median_of_the_runs_ratios():
    row = compare("speed", [10, 30, 90], [10, 10, 60], at_least=2)
    assert row.cells()[1:5] == ("30", "10", "1.5 (1 to 3; 3 runs)", "at least 2: **missed**")
    row = compare("time", [2], [2500], at_least=65, is_inverse=True)
    assert row.cells()[1:5] == ("2", "2,500", "1,250 times lower", "at least 65: met")
    shares = [compare("share", [value], [1], **within(0.1, of=3)) for value in (2.6, 3, 3.4)]
    assert [row.is_missed for row in shares] == [True, False, True]
    assert Row("memory", 801, theirs=900, at_most=800).is_missed


def test_the_pages_and_plots_come_from_the_saved_rows(root):
    prose = [writer.BLOCK.sub("", page) for page in pages(root)]
    fast = compare("a <b> | c (tokens/s)", [400], [100], at_least=3.5, key="adapters")
    slow = compare("first token (ms)", [80], [100], at_most=0.7, key="ttft")
    save(root, "yardstick-135m-exact", fast, slow)
    save(root, "cold-starts-trace", compare("TTFT (ms)", [5], [200], at_most=0.14, key="ttft"))
    writer.write(root)

    page, readme = pages(root)
    assert r"| a <b> \| c (tokens/s) | 400 | 100 | 4 | at least 3.5: met |" in page
    assert "| 80 | 100 | 0.8 | at most 0.7: **missed** |" in page
    assert "2030-01-02" not in page and "abc1234" not in page
    assert "| up to 86% lower | `cold-starts-trace`: " in page
    assert [part.name for part in suite.PARTS if page.count(f"(`{part.name}`)") != 1] == []
    assert "| 16 clients on 16 LoRAs (tokens/s) | 400 | 100 | 2 cores of One (AVX2) |" in readme
    assert "| nothing loaded, 16 tokens in: the first token (ms) | not measured |" in readme
    plot = ElementTree.parse(root / writer.FOLDER / "yardstick.svg")
    assert {"a <b> | c", "4", "first token", "1.25"} <= {each.text for each in plot.iter()}
    plot = ElementTree.parse(root / writer.FOLDER / "published.svg")
    assert {"ServerlessLoRA: TTFT", "40"} <= {each.text for each in plot.iter()}

    writer.write(root)
    assert pages(root) == [page, readme]
    assert [writer.BLOCK.sub("", page) for page in pages(root)] == prose


def test_a_part_keeps_only_its_last_result_and_a_table_has_one_machine(root):
    save(root, "ledger-overhead", Row("replaced", 1))
    save(root, "ledger-overhead", Row("latest", 2), cpu="Another")
    save(root, "ledger-rate", Row("elsewhere", 3))
    save(root, "ledger-size", Row("beside it", 4), cpu="Another")
    writer.write(root)

    page, _ = pages(root)
    _, first, second = page.split("Run on 2 cores of ")
    assert first.startswith("Another (AVX2) and 8 GiB:")
    assert "| latest | 2 |" in first and "| beside it | 4 |" in first
    assert second.startswith("One (AVX2) and 8 GiB:") and "| elsewhere | 3 |" in second
    assert "| replaced |" not in page


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_a_part_that_fails_says_why_and_keeps_its_result_while_the_rest_run(root):
    save(root, "yardstick-1b-int8", Row("from before", 7))
    [lacking] = suite.chosen(["yardstick-1b-int8"])
    working = suite.Part("planning", "", "planning --case batch --repeats 1", 0, needs_idle=False)
    options = Namespace(work=root, llama_cpp=None, trace=None, limit_minutes=5)

    failures = bench.run([lacking._replace(needs_idle=False), working], options, root)

    assert list(failures) == [lacking.name]
    assert "--llama-cpp" in failures[lacking.name]
    page, _ = pages(root)
    assert "| from before | 7 |" in page
    assert "| a plan with 64 requests (mean ms) |" in page
