"""What the compiler shows of the Triton kernels, for chips that need not be here."""

import itertools
import re

import pytest
from support.processes import fresh_process

pytest.importorskip("triton")

from offline import TARGETS
from support.triton_offline import NAMED, Cell

from lateops._backends.plans.samples import Sizes
from lateops._backends.plans.works import WORKS

STACK_BYTES = 64  # a few spilled registers


@pytest.fixture(scope="module")
def offline():
    with fresh_process(TRITON_INTERPRET="0") as call:
        yield lambda name, *arguments: call(f"support.triton_offline:{name}", *arguments)


def assert_sound(offline, target, cells):
    faults = offline("faults", target, cells)
    assert cells and not faults, "\n".join(f"{cell}: {fault}" for cell, fault in faults.items())


def test_a_planted_race_and_an_oversized_kernel_are_found(offline):
    assert offline("planted_fault", "sm_90", 64, False) is None
    assert "overwrites" in offline("planted_fault", "sm_90", 64, True)
    assert offline("planted_fault", "sm_90", 256, False) is None
    assert "bytes of shared memory" in offline("planted_fault", "sm_86", 256, False)


def test_norms_do_not_race_with_hoppers_products(offline):
    cells = [Cell("cosines", dim) for dim in (100, 192, 256, 320, 512)]
    assert_sound(offline, "sm_90", [*cells, Cell("pooling all pairs", 320)])


@pytest.mark.parametrize("target", ["sm_86", "sm_120"])
def test_float32_fits_consumer_cards(offline, target):
    assert_sound(offline, target, [Cell("float32", dim) for dim in (36, 64, 128)])


@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_the_first_plan_fits_at_every_change_of_tile(offline, target):
    cells = offline("cells", target, ["all pairs"])
    assert_sound(offline, target, [cell for cell in cells if cell.dim % 16 == 0 and cell.plan == 0])


@pytest.mark.parametrize("target", TARGETS)
def test_plans_drawn_from_the_whole_matrix_fit_and_have_no_race(offline, target, request):
    option = request.config.getoption
    count = option("--plans") or (40 if option("--full") else 2)
    assert_sound(offline, target, offline("cells", target, list(NAMED), count))


def assert_assembles(offline, target, work):
    for job in ("forward", "backward")[: 1 + work.trains]:
        kernels = offline("assembled", target, Cell(work.name, work.dim, job))
        for kernel in kernels:
            assert kernel.stack <= STACK_BYTES and not kernel.has_atomics, kernel[:6]
        opcodes = " ".join(opcode for kernel in kernels for opcode in kernel.opcodes)
        assert job == "backward" or re.search("MMA|v_mfma", opcodes)


@pytest.mark.parametrize("target", TARGETS)
def test_training_assembles_for_every_chip(offline, target):
    work = NAMED["training"]._replace(trains=target in ("sm_90", "gfx942"))
    assert_assembles(offline, target, work)


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.name)
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_typical_work_assembles_without_spills_or_atomics(offline, full, target, work):
    assert_assembles(offline, target, work)


def test_a_mask_sends_no_rows_through_registers(offline):
    """Each change of their layout would take barriers, beyond the pipeline's two."""
    (kernel,) = offline("assembled", "sm_80", Cell("cosines", 128))
    assert kernel.main_loop.barriers == 2 and kernel.stack <= STACK_BYTES


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_search_kernels_assemble(offline, target):
    kernels = offline("search_kernels", target)
    assert len(kernels) == 5
    assert all(kernel.stack <= STACK_BYTES and not kernel.has_atomics for kernel in kernels)


def test_no_length_or_batch_size_compiles_a_new_kernel(offline):
    shapes = itertools.product((1, 2, 16), (1, 5, 16, 32, 39, 64, 200), (1, 16, 300))
    all_sizes = [Sizes(count, count, q_length, d_length) for count, q_length, d_length in shapes]
    names = offline("kernels_over_sizes", "training", all_sizes)
    # The forward kernel has a tile for few, for some and for many query tokens.
    assert names.count("forward_kernel") <= 3 and len(names) - names.count("forward_kernel") == 2
