"""The simulated device must refuse what real ones do, or the tests that run on it prove nothing."""

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("host_waits")]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ones: ones.double(), "float64"),
        (lambda ones: ones.to("cpu", torch.float64), "float64"),
        (lambda ones: torch.ones(2, dtype=torch.float64).to(ones.device), "float64"),
        (lambda ones: ones + torch.ones(2), "same device"),
        (lambda ones: torch.cat([ones, torch.ones(2)]), "same device"),
        (lambda ones: torch.multinomial(ones, 1, generator=torch.Generator()), "generator"),
        (lambda ones: ones.numpy(), "numpy"),
    ],
)
def test_it_refuses_what_cuda_or_mps_does(device, mistake, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        mistake(torch.ones(2, device=device))


def test_it_autocasts_as_cuda_does(device):
    square = torch.ones(2, 2, device=device)

    with torch.autocast(device.type, torch.bfloat16):
        assert (square @ square).dtype == torch.bfloat16
        # A CPU would stay in bf16.
        assert (square @ square).softmax(dim=0).dtype == torch.float32


def test_only_waits_for_the_host_are_counted(device, host_waits):
    ones = torch.ones(2, device=device)

    with host_waits() as waits:
        (ones * 2).softmax(dim=0)[ones.long()].add_(torch.ones(2).to(device, non_blocking=True))
        assert not waits
        ones.sum().item(), ones.cpu(), ones.nonzero(), ones[ones > 0], torch.ones(2).to(device)

    assert [kind for kind, _ in waits.elements()] == ["item", "to host", "aten::nonzero", "aten::index", "to device"]
