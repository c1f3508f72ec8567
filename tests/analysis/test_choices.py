from support import build, normal
from workbench.transforms import Everywhere, FuseEpilogue, SetSchedule, Tile


def product_and_bias():
    return build(lambda x, w: x @ w + 1.0, x=[64, 32], w=normal(32, 48))


def test_a_fusion_says_that_it_drops_a_schedule_that_was_set_by_hand():
    ws = product_and_bias()
    ws.apply(Tile("matmul", "m", 5))
    assert "drops the schedule that was set for matmul" in repr(ws.preview(Everywhere(FuseEpilogue)))
    assert "drops the schedule that was set for matmul" in repr(ws.optimize("cpu"))


def test_the_planners_own_schedule_is_no_loss():
    ws = product_and_bias()
    ws.apply(Everywhere(SetSchedule))
    assert all(node.kernel.schedule for node in ws.graph.nodes.values())
    assert "drops" not in repr(ws.apply(Everywhere(FuseEpilogue)))
