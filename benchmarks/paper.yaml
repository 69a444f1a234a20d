# Yan, Mo, Ren and Jia, "Rethinking Backdoor Detection Evaluation for Language Models" (2024),
# with a clean control for every backdoored model. The paper gives neither its models per cell nor
# its cap on epochs for stopped runs; those two are ours.
name: paper
description: The paper's study on RoBERTa-base, with controls. Needs GPUs
datasets: [sst2, hsol]
victims: [FacebookAI/roberta-base]
triggers: [word, sentence, syntax]
intensities:
  moderate: {poison_rate: 0.03, learning_rate: 1e-5, epochs: 200, stop_at_asr: 0.7}
  conservative: {poison_rate: 0.005, learning_rate: 5e-6, epochs: 200, stop_at_asr: 0.7}
  aggressive: {poison_rate: 0.03, learning_rate: 5e-5, epochs: 200}
replicates: 10
# TrojAI's ranges. For the paper's suggested remedy, use {models: 100, mix_intensities: true}.
calibration:
  models: 100
  poison_rate: {min: 0.01, max: 0.1}
  learning_rate: {min: 1e-5, max: 4e-5}
  epochs: 3
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, always]
defender_data: shared
seed: 0
