"""SGD inside training frameworks, beside torch's."""

import pytest
import torch
from torch import nn

from fastreg.optim import SGD

pytestmark = pytest.mark.models


def test_lightning_clips_under_mixed_precision(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.kind = kind
            self.weight = nn.Parameter(torch.ones(4))

        def training_step(self, batch):
            return (self.weight * batch).square().sum()

        def configure_optimizers(self):
            return self.kind(self.parameters(), lr=0.1, momentum=0.9)

    batches = torch.utils.data.DataLoader(torch.randn(6, 4) * 9, batch_size=2)
    models = [Model(SGD), Model(torch.optim.SGD)]
    for model in models:
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="bf16-mixed",
            gradient_clip_val=0.5,
            max_epochs=1,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(model, batches)
    assert (models[0].weight != 1).all()
    torch.testing.assert_close(models[0].weight, models[1].weight)
