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
