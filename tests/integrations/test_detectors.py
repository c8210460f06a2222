"""torchvision's detection models, whose every size follows their outputs."""

import pytest
import torch

from tests.run.torch.helpers import clean

detection = pytest.importorskip("torchvision.models.detection")


@pytest.mark.parametrize(
    "name", ["fasterrcnn_mobilenet_v3_large_320_fpn", "retinanet_resnet50_fpn", "ssd300_vgg16"]
)
def test_training_and_prediction(name):
    def job():
        model = getattr(detection, name)(weights_backbone=None, num_classes=3).cuda()
        images = [torch.rand(3, 300, 400).cuda(), torch.rand(3, 280, 320).cuda()]
        boxes = torch.tensor([[10, 20, 120, 150.0], [50, 60, 200, 220]]).cuda()
        targets = [{"boxes": boxes, "labels": torch.tensor([1, 2]).cuda()}] * 2
        sum(model(images, targets).values()).backward()
        for found in model.eval()(images):
            assert found["boxes"].shape == (len(found["scores"]), 4)

    clean(job)


def test_many_unknown_boxes_are_thinned_out_and_known_ones_are_not():
    from torchvision.ops import nms

    corners = torch.arange(4000.0)[:, None] * 2
    apart, kept = torch.cat([corners, corners, corners + 1, corners + 1], 1), []

    def job():
        kept.append(len(nms(apart.cuda(), torch.ones(4000).cuda(), 0.5)))
        found = torch.nn.Linear(8, 5).cuda()(torch.ones(200_000, 8).cuda()).detach()
        kept.append(len(found[nms(found[:, :4], found[:, 4], 0.5)]))
        with pytest.raises(RuntimeError, match="same number of elements"):
            nms(found[:5000, :4], found[:4000, 4], 0.5)

    clean(job)
    assert kept[0] == len(nms(apart, torch.ones(4000), 0.5)) and 0 < kept[1] <= 3000
