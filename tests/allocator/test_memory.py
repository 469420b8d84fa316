from sublet.allocator.cache.blocks import BlockPool, chain, scope_of
from sublet.allocator.prediction.latency import Latency
from sublet.allocator.residency.instances import Instance, Instances
from sublet.allocator.residency.memory import Caps, Item, Memory
from sublet.simulation.simulator import Device


def test_requests_that_grow_in_turn_keep_their_blocks_together_until_addresses_run_out():
    pool = BlockPool(block_bytes=1, memory_bytes=96)
    tables = [[pool.take(None)] for _ in range(3)]
    for _ in range(20):
        for table in tables:
            table.append(pool.take(table[-1]))
    assert tables == [list(range(first, first + 21)) for first in (0, 64, 128)]
    others = [pool.take(None) for _ in range(pool.size - 63)]
    assert sorted(others + [block for table in tables for block in table]) == list(range(pool.size))
    pool.check()


def test_keys_tell_tenants_versions_and_histories_apart():
    scopes = [scope_of("a", "bc"), scope_of("ab", "c"), scope_of("a", "b")]
    keys = [chain(chain(scope, [first]), [7]) for scope in scopes for first in (1, 2)]
    assert len(set(keys)) == 6


def visit(instances, memory, instance, now_s):
    """One call, whose loads end at once."""
    instances.enter(instance, now_s)
    for item in instance.items:
        if item.state == "absent":
            item.pins += 1
            memory.make_room(item.size_bytes, now_s)
            memory.load(item)
            memory.loaded(item, 1.0)
            item.pins -= 1
    instances.leave(instance, now_s)


def functions(sizes, caps=None):
    model = Item("model", "model", 500, pool=BlockPool(1, 1000), latency=Latency(Device().costs))
    return {
        name: Instance(
            "a", name, (model, Item("variant", name, size, "a")), model, 1, caps or Caps()
        )
        for name, size in sizes.items()
    }


def preloaded(calls, sizes, caps=None):
    memory = Memory(1000)
    instances, made = Instances(memory, lambda scope: None), functions(sizes, caps)
    for turn, name in enumerate(calls):
        visit(instances, memory, made[name], 2 * turn)
        instances.review(2 * turn + 1.5)
        for item in memory.resident:
            memory.loaded(item, 1.0)
    assert all(instance.state == "cold" for instance in made.values())
    return sorted(item.name for item in memory.resident)


def test_spare_memory_goes_to_the_most_value_for_each_byte_with_its_prerequisites():
    sizes = {"x": 150, "y": 150, "z": 150, "L": 390}
    assert preloaded("x", sizes) == []
    assert preloaded("xxxxyyzzzLLLL", sizes) == ["model", "x", "z"]
    assert preloaded("xx" + "L" * 12, sizes) == ["L", "model"]
    assert preloaded("xxxxzzz", sizes, Caps(resident_bytes=200)) == ["model", "x"]


def test_pressure_offloads_the_least_valuable_and_never_what_is_in_use():
    memory = Memory(1000)
    instances, made = Instances(memory, lambda scope: None), functions(dict.fromkeys("wxyz", 160))
    for name in "wxxyyy":
        visit(instances, memory, made[name], 0)
    made["w"].variant.pins = 1
    visit(instances, memory, made["z"], 0)
    assert [item.name for item, _ in memory.unloads] == ["x"]
    made["w"].runner.pins = 1
    assert memory.lack_bytes(400) == 60
    assert not memory.reserve(400, 0) and memory.reserve(340, 0)
    assert sorted(item.name for item in memory.resident) == ["model", "w"]


def test_a_load_is_parked_until_the_memory_that_it_replaces_is_really_free():
    memory = Memory(1000)
    old, large, small = (Item("variant", str(size), size) for size in (800, 700, 100))
    memory.load(old)
    memory.settle()
    memory.loaded(memory.loads.pop(), 1.0)
    memory.make_room(800, 0)
    memory.load(large)
    memory.load(small)
    memory.settle()
    assert (memory.unloads, memory.loads, memory.free_bytes) == ([(old, 800)], [], 200)
    memory.released(800)
    memory.settle()
    assert memory.loads == [large, small]


def test_a_pool_follows_its_likely_use_by_the_watermark_and_gives_back_the_rest():
    memory, model = Memory(1000), functions({"f": 1})["f"].runner
    memory.load(model)
    model.pins, pool, sizes = 1, model.kv, []
    for change in (100, 20, 20, -20, -60, 400):
        memory.expect(pool, change)
        sizes.append(pool.planned_blocks)
    assert sizes == [125, 125, 175, 175, 75, 500]
    memory.drop_blocks(pool, [memory.take_block(pool, None, 0) for _ in range(6)])
    memory.settle()
    assert (len(pool.spare), pool.collect_released()) == (6, [])
    memory.expect(pool, -460)
    memory.settle()
    assert (len(pool.spare), len(pool.collect_released())) == (0, 6)


def test_what_a_load_requires_stays_until_the_load_ends():
    for succeeds in (True, False):
        memory = Memory(1000)
        instances = Instances(memory, lambda _: None)
        template = Item("template", "template", 100)
        process = Item("process", "process", 100, requires=(template,))
        memory.load(template)
        memory.loaded(template, 1.0)
        memory.load(process)  # for a request that was then cancelled
        instances.review(0)
        assert template.state == "ready" and not memory.reserve(900, 0)
        if succeeds:
            memory.loaded(process, 1.0)
        else:
            memory.unload(process)
        instances.review(0)
        assert not memory.resident
