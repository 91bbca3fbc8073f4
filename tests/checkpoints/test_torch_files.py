import numpy as np
import pytest

from laminax.checkpoints import read_torch_checkpoint
from laminax.errors import CheckpointError
from tests.checkpoints.samples import Call, dumps, tensor, torch_legacy, torch_zip


@pytest.fixture(params=[torch_zip, torch_legacy])
def read(request, tmp_path):
    def read(saved):
        (tmp_path / "model.bin").write_bytes(request.param(dumps(saved, 2)))
        return read_torch_checkpoint(tmp_path / "model.bin")

    return read


def test_offsets_and_strides_select_from_a_shared_storage(read):
    views = [(0, (3, 2), (1, 3)), (1, (3,), (2,)), (5, (), ()), (2, (2, 2), (0, 1)), (6, (0,), (1,))]
    arrays = read({str(n): tensor(*view) for n, view in enumerate(views)})
    expected = [[[0, 3], [1, 4], [2, 5]], [1, 3, 5], 5, [[2, 3], [2, 3]], []]
    assert [array.tolist() for array in arrays.values()] == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (tensor(1, (6,), (1,)), "does not fit"),
        (tensor(0, (2**20, 2**20), (0, 0)), "does not fit"),
        (tensor(0, (2,), (-1,)), "impossible size"),
        (tensor(-1, (1,), (1,)), "impossible size"),
        (tensor(0, (1,), (1,), stored=2**50), "only 24 are there|not as long as declared"),
        (Call("my_models.Net"), r"holds my_models\.Net, which laminax refuses"),
        ({"nested": tensor(0, (6,), (1,))}, "'w' is not a named tensor"),
    ],
)
def test_what_is_not_a_sound_tensor_is_refused(read, value, message):
    with pytest.raises(CheckpointError, match=message):
        read({"w": value})


@pytest.mark.peers
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_files_read_as_torch_reads_them(tmp_path, zipped, protocol):
    import torch

    torch.manual_seed(0)
    base = torch.randn(4, 6) * 20
    saved = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
    saved |= {"base": base, "tied": base, "t": base.T, "slice": base[1:, 2::3], "0-d": base[2, 2]}
    saved |= {"expanded": torch.arange(3).expand(2, 3), "empty": torch.zeros(0, 3)}
    saved["parameter"] = torch.nn.Parameter(base + 1)
    for name in ["float16", "bfloat16", "float64", "bool", "uint8", "int8", "int16", "int32", "complex64"]:
        saved[name] = base.to(getattr(torch, name)).T[1:]
    torch.save(saved, tmp_path / "m.bin", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    arrays = read_torch_checkpoint(tmp_path / "m.bin")
    assert list(arrays) == list(saved)
    for name, expected in saved.items():
        assert (f"torch.{arrays[name].dtype}", arrays[name].shape) == (str(expected.dtype), expected.shape)
        assert arrays[name].tolist() == expected.tolist()
    assert np.shares_memory(arrays["base"], arrays["tied"])


@pytest.mark.peers
def test_a_whole_module_and_a_lazy_conjugate_are_refused(tmp_path):
    import torch

    for saved, message in [
        (torch.nn.Linear(1, 1), "Linear"),
        ({"w": torch.tensor([1j]).conj()}, "conjugated"),
    ]:
        torch.save(saved, tmp_path / "m.bin")
        with pytest.raises(CheckpointError, match=message):
            read_torch_checkpoint(tmp_path / "m.bin")
