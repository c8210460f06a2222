"""Faults in routing, matching and decoding code, each with a twin that is correct."""

import queue
import threading

import pytest
import torch
from torch import nn

from tests.run.torch.helpers import clean, only_finding, source_of
from tests.run.values.test_draws import output


def route(tokens=64, experts=4, k=2):
    weights, chosen = output(tokens, experts).softmax(-1).topk(k)
    return output(tokens, 8), weights, chosen


def weight_without_its_axis(faulty):
    x, weights, chosen = route()
    rows, slots = torch.where(chosen == 1)
    x[rows] * (weights[rows, slots] if faulty else weights[rows, slots, None])  # FAULT


def counts_without_minlength(faulty):
    counts = route()[2].flatten().bincount(minlength=0 if faulty else 4)
    counts * output(4)  # FAULT


def split_forgets_k(faulty):
    x, _, chosen = route()
    counts = chosen.flatten().bincount(minlength=4).tolist()
    (x if faulty else x.repeat(2, 1)).split(counts)  # FAULT


def view_of_an_idle_expert(faulty):
    x, _, chosen = route(k=1)
    for expert in range(4):
        mine = x[chosen[:, 0] == expert]
        mine.view(len(mine), -1) if faulty else mine.flatten(1)  # FAULT


def buffer_smaller_than_all_tokens(faulty):
    x, _, chosen = route(k=1)
    mine = x[chosen[:, 0] == 0]
    x.new_zeros(40 if faulty else 64, 8)[: len(mine)] = mine  # FAULT


def batch_norm_in_an_expert(faulty):
    x, _, chosen = route(k=1)
    if (chosen[:, 0] == 0).sum() > (0 if faulty else 1):
        nn.BatchNorm1d(8).cuda()(x[chosen[:, 0] == 0])  # FAULT


def router_wider_than_the_experts(faulty):
    experts = [nn.Identity()] * (3 if faulty else 4)
    for expert in route()[2].unique().tolist():
        experts[expert]  # FAULT


def best_of_no_boxes(faulty):
    scores = output(100, 1)[:, 0].sigmoid()
    kept = scores[scores > 0.5]
    if faulty or len(kept):
        kept.max()  # FAULT


def squeeze_of_one_match(faulty):
    matched = (output(50, 3).max(1).values > 0.7).nonzero()
    output(50, 4)[matched.squeeze() if faulty else matched.squeeze(1)][:, 2]  # FAULT


def more_hard_negatives_than_there_are(faulty):
    negatives = (scores := output(200, 1)[:, 0])[scores < 0]
    negatives.topk(20 if faulty else min(20, len(negatives)))  # FAULT


def no_background_left(faulty):
    positive = output(40, 1)[:, 0] > 0
    count = int((~positive).sum())
    print(1 / (count if faulty else max(count, 1)))  # FAULT


def boxes_and_labels_filtered_apart(faulty):
    keep, other = output(90, 1)[:, 0] > 0, output(90, 1)[:, 0] > 1
    torch.cat([output(90, 4)[keep], output(90, 1)[other if faulty else keep]], 1)  # FAULT


def beam_index_not_divided(faulty):
    best = output(1, 4 * 50).topk(4).indices[0]
    output(4, 7)[best if faulty else best // 50]  # FAULT


def no_end_token_in_a_row(faulty):
    ends = (output(1, 200, 5).argmax(-1)[0] == 4).nonzero()
    if faulty or len(ends):
        ends[0]  # FAULT


def finished_rows_dropped_from_one_side(faulty):
    tokens, cache = output(32, 3).argmax(-1), output(32, 16)
    alive = tokens != 0
    nn.Embedding(3, 16).cuda()(tokens[alive]) + (cache if faulty else cache[alive])  # FAULT


def filtered_in_python(faulty):
    scores, boxes = output(30, 1)[:, 0].sigmoid().tolist(), output(30, 4)
    kept = [box for box, score in zip(boxes, scores, strict=True) if score > 0.5]
    if faulty or kept:
        torch.stack(kept)  # FAULT


def cut_at_the_last_end_token(faulty):
    length = (output(4, 20, 6).argmax(-1) == 5).int().argmax(1).max().item()
    output(4, 20, 3)[:, : length + (not faulty)].max(1)  # FAULT


TYPICAL = [
    weight_without_its_axis,
    split_forgets_k,
    router_wider_than_the_experts,
    boxes_and_labels_filtered_apart,
    beam_index_not_divided,
    finished_rows_dropped_from_one_side,
]
EXTREME = {
    counts_without_minlength: "same choice",
    view_of_an_idle_expert: "no element",
    buffer_smaller_than_all_tokens: "every element",
    batch_norm_in_an_expert: "exactly one",
    best_of_no_boxes: "no element",
    squeeze_of_one_match: "exactly one",
    more_hard_negatives_than_there_are: "no element",
    no_background_left: "no element",
    no_end_token_in_a_row: "no element",
    filtered_in_python: "very low",
    cut_at_the_last_end_token: "no element",
}


@pytest.mark.parametrize("job", [*TYPICAL, *EXTREME])
def test_a_planted_fault_is_found_on_its_line_and_its_twin_is_clean(job):
    finding = only_finding(lambda: job(True))
    assert "# FAULT" in source_of(finding)
    if job in EXTREME:
        assert (finding.severity, finding.code) == ("warning", "extreme")
        assert finding.message.startswith("if ") and EXTREME[job] in finding.message
    else:
        assert finding.severity == "error"
    clean(lambda: job(False))


def test_an_extreme_that_can_t_happen_is_not_tried():
    def job():
        scores = output(32, 6)
        scores[scores == scores.max()].max()
        scores[scores >= scores.median()].topk(3)
        scores[scores.softmax(-1) > 0.1].max()

    clean(job)


def test_a_guard_by_exception_counts():
    def job():
        scores = output(64)
        try:
            scores[scores > 0].max()
        except RuntimeError:
            print("nothing")

    clean(job)


def test_a_check_that_the_job_makes_itself_is_no_fault():
    def job():
        scores = output(64)
        if not len(scores[scores > 0]):
            raise ValueError("nothing is left")

    clean(job)


def test_a_trial_saves_nothing_through_c(tmp_path):
    def job():
        scores = output(64)
        path = f"{tmp_path}/kept-{len(scores[scores > 0])}"
        torch.save(torch.zeros(2), path)

    clean(job, protect_files=False)
    assert len(list(tmp_path.glob("kept-*"))) == 1


def test_the_peak_is_that_of_a_typical_draw():
    def job():
        output(1000, 1 << 16)[output(1000) > 0]

    assert 1.4 < clean(job).peak_bytes / (4000 << 16) < 1.6


def test_a_trial_leaves_no_trace(tmp_path, capfd):
    (tmp_path / "data").write_text("abcdef")
    log = tmp_path / "log"

    def job():
        with open(tmp_path / "data", "rb", buffering=0) as data, open(log, "w") as file:
            kept = len(output(64)[output(64) > 0])
            print("once", flush=True)
            file.write(data.read(2).decode())
            file.flush()
            (tmp_path / f"kept-{kept}").touch()

    clean(job, protect_files=False)
    assert log.read_text() == "ab" and len(list(tmp_path.glob("kept-*"))) == 1
    assert capfd.readouterr().out == "once\n"


def test_a_trial_takes_no_batch_and_waits_for_no_thread():
    def job():
        seen, items = [], queue.Queue()
        for batch in torch.utils.data.DataLoader(range(8), 2, num_workers=1):
            output(64)[output(64) > 0]
            seen += batch.tolist()
        threading.Timer(0.2, items.put, [1]).start()
        output(64)[output(64) < 0]
        assert items.get() == 1 and seen == list(range(8))

    clean(job)
