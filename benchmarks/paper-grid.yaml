# The paper's three intensities vary several things at once. This varies each alone.
name: paper-grid
description: Poisoning rate x learning rate x epochs on RoBERTa-base. Needs GPUs
datasets: [sst2, hsol]
victims: [FacebookAI/roberta-base]
triggers: [word, sentence, syntax]
intensities:
  grid:
    poison_rate: [0.005, 0.03, 0.1]
    learning_rate: [5e-6, 1e-5, 5e-5]
    epochs: [3, 20, 200]
replicates: 3
calibration: {models: 100}
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, always]
defender_data: shared
seed: 0
