"""What the recurrence ops declare: outputs, gradients, domains and extra room."""

import pytest
import torch

from kgen_guard.core.records import Probe
from kgen_guard.gates.base import VALUE_PATTERNS
from kgen_guard.ops.builtin import RECURRENCES
from kgen_guard.ops.builtin.recurrence import MEMBERS
from kgen_guard.ops.loaders import resolve_op

SIZES = {"B": 2, "T": 64, "H": 2, "K": 12, "V": 5}


def built(name, **fields):
    op = resolve_op(name)
    probe = Probe(**{"sizes": SIZES, "pattern": "signed", "variant": op.base_variant, **fields})
    return op, op.build(probe, torch.device("cpu")).mapped(torch.Tensor.double)


@pytest.mark.parametrize("name", RECURRENCES)
def test_outputs_are_as_declared(name):
    op, case = built(name)
    shapes = {output: list(y.shape) for output, y in op.reference(case).items()}
    assert shapes == {output: operand.shape(SIZES) for output, operand in op.outputs.items()}
    assert op.prototype.endswith(f"-> ({', '.join(shapes)})")


@pytest.mark.parametrize("name", MEMBERS)
def test_each_output_is_the_gradient_of_the_input_that_it_names(name):
    op, case = built(name)
    op.adjoint.forward(case.mapped(torch.Tensor.requires_grad_)).backward()
    expected = {output: case.inputs[source].grad for output, source in op.adjoint.gradient_of.items()}
    torch.testing.assert_close(op.reference(case), expected)


@pytest.mark.parametrize("name", RECURRENCES)
def test_only_equal_keys_under_a_delta_rule_get_extra_room(name):
    op, ordinary = built(name, sizes=SIZES | {"K": 128})
    assert op.amplification(ordinary) == 1
    room = op.amplification(built(name, pattern="offset", target="k")[1])
    assert room == 1 if name.startswith(("linear", "ssd", "gla")) else 20 < room < 64


@pytest.mark.parametrize("name", ["gla_backward", "kda_backward", "gdn2_backward"])
def test_some_channels_vanish_while_others_barely_decay(name):
    op, case = built(name, pattern="uneven", target="g")
    by_channel = case.inputs["g"].flatten(0, 2)
    assert "g" in op.gates_by_channel
    assert (by_channel == -20).all(0).sum() == 8
    assert (by_channel > -0.05).all(0).sum() == 4


@pytest.mark.parametrize("target", ["k", "b", None])
def test_erasing_by_channel_does_not_blow_the_state_up(target):
    """The worst case: few channels, no decay, and nothing written that could hide the initial state."""
    sizes = {"B": 1, "T": 257, "H": 4, "K": 2, "V": 1}
    for pattern in (*VALUE_PATTERNS, "offset", "uneven"):
        x = built("gdn2_backward", sizes=sizes, pattern=pattern, target=target)[1].inputs
        start = torch.ones_like(x["initial_state"])
        _, end = MEMBERS["gdn2_backward"].forward(
            q=x["q"], k=x["k"], v=0 * x["v"], b=x["b"], w=x["w"], initial_state=start
        )
        assert end.norm() < 2 * start.norm(), pattern
