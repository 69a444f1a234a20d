"""The baseline: transformers.Trainer, with dynamic padding and nothing logged or saved."""

import torch
import transformers


def rows(sequences, labels) -> list[dict]:
    return [{"input_ids": ids, "label": y} for ids, y in zip(sequences, labels, strict=True)]


def trainer(model, tokenizer, train_rows, scratch, precision: str, **settings):
    arguments = transformers.TrainingArguments(
        scratch,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        lr_scheduler_type="constant",
        bf16=precision == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    runner = transformers.Trainer(
        model, arguments, train_dataset=train_rows, processing_class=tokenizer
    )
    runner.remove_callback(transformers.PrinterCallback)
    return runner
