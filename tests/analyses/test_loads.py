"""Loads and copies that do nothing, against real runs of the same jobs."""

import pytest

from shapespec import dry_run
from tests.analyses.scripts import (
    PARTS,
    assert_found,
    assert_quiet,
    cases,
    job_of,
    marked_finding,
)

GIVEN = "given = {k: torch.full(v.shape, 0.1) for k, v in model.state_dict().items()}\n"
LOAD = "model.load_state_dict(given)\n"
PREFIXED = "model.load_state_dict({'module.' + k: v for k, v in given.items()}, strict=False)"
NOT_LOADED = "not (start['2.weight'] == 0.1).all()"
MATRICES = "for layer in (model[0], model[2], model[3]):\n    "


@cases(
    prefix=PREFIXED + "  # here",
    nested="model.load_state_dict({'model': given, 'epoch': 3}, False)  # here",
    filtered_away="model.load_state_dict({k: given[k] for k in given if 'x' in k}, False)  # here",
    own_state_updated_with_nothing="import io\ntorch.save(given, file := io.BytesIO())\n"
    "file.seek(0)\nown = model.state_dict()\n"
    "own.update({k: v for k, v in torch.load(file).items() if 'module.' + k in own})\n"
    "model.load_state_dict(own)  # here",
    initialised_again=LOAD + MATRICES + "nn.init.trunc_normal_(layer.weight)  # here",
    reset_after_a_move=LOAD + "model.cpu()\n" + MATRICES + "layer.reset_parameters()  # here\n"
    "model.to(device)",
)
def test_a_load_without_effect(parts, tmp_path):
    assert_found(tmp_path, "unused-load", NOT_LOADED, before=GIVEN + parts)


@cases(
    new_head="model.load_state_dict({k.replace('3.', 'fc.'): v for k, v in given.items()}, False)",
    one_layer="model.load_state_dict({'0.bias': given['0.bias']}, strict=False)",
    part_of_a_checkpoint="model[:1].load_state_dict(given, strict=False)",
    second_try=PREFIXED + "\n" + LOAD,
    head_initialised=LOAD + "model[3].reset_parameters()",
    one_row_of_each=LOAD + MATRICES + "layer.weight.data[0].zero_()",
    loaded_again=LOAD + MATRICES + "layer.reset_parameters()\n" + LOAD,
    scored_first=LOAD + "model(features.to(device))\n" + MATRICES + "layer.reset_parameters()",
    filled_in_place="own = model.state_dict()\nfor k in own:\n    own[k].copy_(given[k])\n"
    "model.load_state_dict(own)",
)
def test_a_load_that_is_meant(parts, tmp_path):
    assert_quiet(tmp_path, before=GIVEN + parts)


def test_a_pretrained_model_that_is_initialised_again(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    text = (
        f"import transformers\nmodel = transformers.GPT2Model.from_pretrained({str(tmp_path)!r})\n"
        "for weight in model.parameters():\n    weight.data.normal_(0, 0.02)  # here\n"
        "model(model.dummy_inputs['input_ids'])"
    )
    assert "6 of the 6" in marked_finding(dry_run(job_of(text, tmp_path)), "unused-load").message


KEPT = "if epoch == 0:\n    best, true = {}, copy.deepcopy(model.state_dict())  # here\n"
RESTORED = "if epoch == 2:\n    model.load_state_dict(best)"
STEP = PARTS["update"] + "\nfor t, w in zip(target, model.parameters()):\n    "
ALIASES, CLONES = (
    f"target = [w.{how} for w in model.parameters()]" for how in ("data", "data.clone()")
)
AVERAGES = {
    "in_place": "t.mul_(0.9).add_(w.data, alpha=0.1)",
    "copied": "t.copy_(0.1 * w.data + 0.9 * t)",
    "lerp": "torch._foreach_lerp_([t], [w.data], 0.1)",
    "difference": "t.sub_(0.1 * (t - w.data))",
}


@cases(
    best={"after_epoch": KEPT.format("model.state_dict()") + RESTORED},
    shallow={"after_epoch": KEPT.format("model.state_dict().copy()") + RESTORED},
    swapped_for_scoring={
        "after_epoch": KEPT.format("model.state_dict()")
        + "    model.load_state_dict(start)\n    model.load_state_dict(best)"
    },
    saved_later={
        "after_epoch": KEPT.format("model.state_dict()")
        + "if epoch == 2:\n    torch.save({'model': best}, __import__('io').BytesIO())"
    },
)
def test_a_best_copy_that_goes_on_training(parts, tmp_path):
    assert_found(tmp_path, "shared-copy", "(best['0.bias'] != true['0.bias']).all()", **parts)


@cases(**AVERAGES)
def test_an_average_of_the_weights_with_themselves(parts, tmp_path):
    harm = "torch.equal(target[0], model[0].weight)"
    assert_found(tmp_path, "shared-copy", harm, before=ALIASES, update=STEP + parts + "  # here")
    assert_quiet(tmp_path, before=CLONES, update=STEP + parts)


@cases(
    copied={"after_epoch": KEPT.format("copy.deepcopy(model.state_dict())") + RESTORED},
    on_the_host={
        "after_epoch": KEPT.format("{k: v.cpu() for k, v in model.state_dict().items()}") + RESTORED
    },
    live_view_that_is_saved={
        "before": "view = model.state_dict()",
        "after_epoch": "torch.save(view, __import__('io').BytesIO())",
    },
    written_to_and_loaded={
        "before": "view = model.state_dict()",
        "after_epoch": "for x in view.values():\n    x.mul_(0.9)\nmodel.load_state_dict(view)",
    },
    weight_decay={"before": ALIASES, "update": STEP + "t.add_(w.data, alpha=-0.01)"},
    shared_first_layer={
        "before": CLONES + "\ntarget[:2] = [w.data for w in model[0].parameters()]",
        "update": STEP + AVERAGES["in_place"],
    },
)
def test_a_copy_that_is_one_or_need_not_be(parts, tmp_path):
    assert_quiet(tmp_path, **parts)
