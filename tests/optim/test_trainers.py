"""The optimizers inside training frameworks, beside torch's."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fastreg.optim import SGD, AdamW

pytestmark = pytest.mark.models


KINDS = {
    "sgd": (partial(SGD, momentum=0.9), partial(torch.optim.SGD, momentum=0.9)),
    # A large eps, so that the weights show the gradients' scale.
    "adamw": (partial(AdamW, eps=0.1), partial(torch.optim.AdamW, eps=0.1)),
}
kinds = pytest.mark.parametrize(("ours", "stock"), KINDS.values(), ids=KINDS)


@kinds
def test_lightning_clips_under_mixed_precision_or_leaves_it_to_the_step(tmp_path, ours, stock):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.kind = kind
            self.weight = nn.Parameter(torch.ones(4))

        def training_step(self, batch):
            return (self.weight * batch).square().sum()

        def configure_optimizers(self):
            return self.kind(self.parameters(), lr=0.1)

    batches = torch.utils.data.DataLoader(torch.randn(6, 4) * 9, batch_size=2)

    def fit(kind, limit):
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="bf16-mixed",
            gradient_clip_val=limit,
            max_epochs=1,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(model := Model(kind), batches)
        return model.weight

    expected = fit(stock, 0.5)
    assert (expected != 1).all()
    torch.testing.assert_close(fit(ours, 0.5), expected)
    torch.testing.assert_close(fit(partial(ours, max_grad_norm=0.5), None), expected)


@kinds
def test_accelerate_accumulates_and_resumes(tmp_path, ours, stock):
    from accelerate import Accelerator

    start, batches = nn.Linear(4, 2), torch.randn(8, 3, 4) * 9

    def train(kind, batches, limit=None, resume=False):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = copy.deepcopy(start)
        model, optimizer = accelerator.prepare(model, kind(model.parameters(), lr=0.1))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().sum())
                if limit and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), limit)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model.state_dict()

    clipping = partial(ours, max_grad_norm=0.5)
    train(clipping, batches[:4])
    torch.testing.assert_close(
        train(clipping, batches[4:], resume=True), train(stock, batches, 0.5)
    )


def test_the_hugging_face_trainer_resumes_a_stock_run(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    start = transformers.BertForSequenceClassification(config)
    data = [{"input_ids": torch.randint(9, (5,)), "labels": k % 2} for k in range(8)]

    def train(kind, options, limit, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=2,
            max_steps=4,
            save_steps=2,
            weight_decay=0.1,
            max_grad_norm=limit,
            report_to=[],
        )
        trainer = transformers.Trainer(
            copy.deepcopy(start),
            arguments,
            train_dataset=data,
            optimizer_cls_and_kwargs=(kind, {"lr": 0.1, "eps": 1e-3, **options}),
        )
        trainer.train(resume)
        return trainer.model.state_dict()

    expected = train(torch.optim.AdamW, {}, 0.01)
    for resume in str(tmp_path / "checkpoint-2"), None:
        torch.testing.assert_close(train(AdamW, {"max_grad_norm": 0.01}, 0, resume), expected)
