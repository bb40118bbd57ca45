import pytest
import torch
from torch import nn

from rcmodel import InputError
from rcmodel.faults import BitErrorRate, BitFlips, OutputInjection, inject_output


def test_each_call_gets_new_flips_until_undone(model, images, device, unpack_bits, find_changed_bits):
    model, images = model.to(device), images.to(device)
    clean = unpack_bits({"output": model(images)})
    with inject_output(model, "5", BitFlips(3), seed=0) as record:
        flipped_bits = [find_changed_bits(clean, {"output": model(images)}) for _ in range(2)]
    assert flipped_bits == [{(flip.tensor, 32 * flip.element + flip.bit) for flip in call} for call in record.calls]
    assert len(record) == 6 and flipped_bits[0] != flipped_bits[1]
    record.undo()
    assert not find_changed_bits(clean, {"output": model(images)}) and not model[5]._forward_hooks


def test_fault_propagates_to_later_layers(model, images):
    with inject_output(model, "0", BitErrorRate(1), bits="sign"):
        faulty = model(images)
    assert torch.equal(faulty, model[1:](-model[0](images)))


def test_input_that_aliases_output_is_unchanged():
    model, x = nn.Sequential(nn.Identity()), torch.ones(3)
    with inject_output(model, "0", BitErrorRate(1), bits="sign"):
        assert (model(x) == -1).all() and (x == 1).all()


def test_tuple_output_is_corrupted_and_differentiable():
    model, x = nn.LSTM(2, 3), torch.ones(4, 1, 2)
    output, (h, c) = model(x)
    with inject_output(model, "", BitErrorRate(1), bits="sign"):
        faulty, state = model(x)
    assert torch.equal(faulty, -output) and torch.equal(state[0], -h) and torch.equal(state[1], -c)
    faulty.sum().backward()
    assert model.weight_ih_l0.grad.isfinite().all()


def test_each_image_gets_the_same_flips():
    model = nn.Sequential(nn.Identity())
    with inject_output(model, "0", BitFlips(2), bits="sign", each_image=True):
        output = model(torch.ones(5, 7))
    assert (output == output[0]).all() and (output[0] == -1).sum() == 2


def test_saved_record_replays_same_outputs(create_model, images, tmp_path):
    model, other_model = create_model(), create_model()
    with inject_output(model, "3", BitFlips(40), bits="mantissa") as record:
        outputs = [model(images), model(images[:5])]
    record.save(tmp_path / "record")
    loaded = OutputInjection.load(tmp_path / "record")
    with loaded.replay(other_model):
        assert torch.equal(other_model(images), outputs[0]) and torch.equal(other_model(images[:5]), outputs[1])
        assert torch.equal(other_model(images), model(images))
    assert not torch.equal(outputs[0], model(images))
    with pytest.raises(InputError, match="another output of '3'"), loaded.replay(other_model):
        other_model(images[:5])
    assert not other_model[3]._forward_hooks


def test_layer_that_is_never_called_is_reported():
    attention, tokens = nn.MultiheadAttention(4, 1), torch.ones(3, 4)  # reads out_proj's weights without calling it
    with (
        pytest.raises(InputError, match="'out_proj' was never called"),
        inject_output(attention, "out_proj", BitFlips()),
    ):
        attention(tokens, tokens, tokens)
    assert not attention.out_proj._forward_hooks


def test_unknown_layer_is_refused(model):
    with pytest.raises(InputError, match="no layer 'conv'"):
        inject_output(model, "conv", BitFlips())


def test_a_compiled_model_is_refused_since_it_ignores_new_hooks(model):
    with pytest.raises(InputError, match="compiled"):
        inject_output(torch.compile(model, backend="eager"), "_orig_mod.0", BitFlips())
