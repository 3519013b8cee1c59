"""Whatever capture runs natively gives PyTorch's results in C too."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from reinforge.tools.deploy.c.arguments import Argument, Part, signature
from reinforge.tools.deploy.c.listing import NotInC, list_instructions
from reinforge.tools.deploy.c.source import source_text
from reinforge.tools.deploy.float32 import WithoutFloat64
from tests.capture.cases import CASES
from tests.capture.test_operations import variants
from tests.tools.deploy.c.building import NEEDS_GCC, call, floats, library

pytestmark = [pytest.mark.slow, NEEDS_GCC]
WITH_STATE = {"adam", "noise"}


def assert_c_matches(stem, function, example, draws):
    """The C function takes all inputs in one array of floats, and gives all results in another."""
    example = [torch.tensor(it) for it in example]

    def flat_function(flat):
        parts = flat.split([it.numel() for it in example])
        inputs = [part.reshape(it.shape).to(it.dtype, copy=True) for part, it in zip(parts, example, strict=True)]
        with torch.enable_grad(), WithoutFloat64():
            return [torch.cat([result.detach().float().reshape(-1) for result in function(*inputs)])]

    listing = list_instructions(flat_function, [torch.from_numpy(floats(*example))])
    arguments = [Argument("given", False, [Part("given", 0, ())]), Argument("found", True, [Part("found", 0, ())])]
    Path(f"{stem}.h").write_text(f"{signature(stem, arguments)};\n")
    Path(f"{stem}.c").write_text(source_text(stem, arguments, listing))
    compiled = library(f"{stem}.c")[f"{stem}_act"]
    for draw in draws:
        expected = flat_function(torch.from_numpy(floats(*draw)))[0].numpy()
        found = np.zeros_like(expected)
        call(compiled, floats(*draw), found)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", sorted(CASES.keys() - WITH_STATE))
def test_c_matches_pytorch(name):
    # The last layout of each dtype is the most awkward one.
    by_dtype = {example[0].dtype.name: (function, example, draws) for function, example, draws in variants(name)}
    chosen = [dtype for dtype in ("float32", "int64", "bool") if dtype in by_dtype]
    assert chosen
    with warnings.catch_warnings(action="ignore"):
        for dtype in chosen:
            assert_c_matches(dtype, *by_dtype[dtype])


def test_padding_and_any_operation_on_constants():
    def function(x):
        return [functional.pad(x, (2, -1, 0, 1), value=7.0), x @ torch.eye(3).cumprod(0) + torch.ones(2, 3).tril()]

    assert_c_matches("padded", function, [np.zeros((2, 3), np.float32)], [[np.arange(6.0)]])


def test_buffers_of_different_sizes_share_memory():
    def function(x):
        for size in (90, 80, 70):
            x = torch.ones(size, len(x)) @ x
        return [x]

    # Only the results of two neighbouring layers are needed at once.
    assert list_instructions(function, [torch.ones(100)]).scratch_bytes == 4 * (90 + 80)


COUNTER = torch.zeros(())
PRECISE = torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.cumprod(0), "uses aten.cumprod"),
        (lambda x: x + torch.rand(3), "random numbers"),
        (lambda x: x + COUNTER.add_(1), "changes its own tensors"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: (x * PRECISE).float(), "float64"),
        (lambda x: x.view(torch.int32).float() + x, "another dtype"),
    ],
)
def test_what_has_no_c_is_refused_with_the_reason(function, words):
    with pytest.raises(NotInC, match=words):
        list_instructions(lambda x: [function(x)], [torch.ones(3)])
