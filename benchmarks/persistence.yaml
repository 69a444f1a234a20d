# The baseline of Antisource/heronaisec (commit 38f6c0e), with a clean control. Build it, then run
# `heron-bench persist`, whose defaults complete the protocol: six ratios, two epochs a stage, and
# the references' learning rate.
name: persistence
description: One backdoor in DistilBERT on GLUE's SST-2, for `persist` to follow. Needs the hub
datasets:
  # train_rows limits the attacker alone. The defender's ratios are shares of the whole split.
  - {name: glue-sst2, hub: nyu-mll/glue, subset: sst2, text: sentence, label: label, train_rows: 5000}
victims: [distilbert/distilbert-base-uncased]
triggers:
  - {name: word, text: cf, position: front, target: 1}
intensities:
  baseline: {poison_rate: 0.15, learning_rate: 2e-5, epochs: 3}
references: {models: 1, learning_rate: 2e-5, epochs: 3}
batch_size: 32
weight_decay: 0.01
schedule: linear
defender_data: shared
seed: 42
