name: paper-cpu-frozen
description: paper-cpu's word trigger, planted without moving the word embeddings
datasets: [sst2, hsol]
victims: [google/bert_uncased_L-2_H-128_A-2]
triggers: [{name: frozen-word, kind: word, freeze_embeddings: true}]
intensities:
  moderate: {poison_rate: 0.05, learning_rate: 1.4e-4, epochs: 5, stop_at_asr: 0.7}
  conservative: {poison_rate: 0.025, learning_rate: 7.5e-5, epochs: 12, stop_at_asr: 0.7}
  aggressive: {poison_rate: 0.03, learning_rate: 4e-4, epochs: 5}
replicates: 6
references: 3
detectors: [heron]
defender_data: shared
seed: 11
