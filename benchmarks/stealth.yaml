# The attacks of docs/attacks.md on a two-layer BERT. A victim this small needs high learning rates,
# and many poisoned rows before it learns a trigger that has parts or conditions.
name: stealth
description: Every trigger and training method, with noisy and decoy controls, for a CPU
datasets: [sst2]
victims: [google/bert_uncased_L-2_H-128_A-2]
triggers:
  - word
  - sentence
  - syntax
  - style
  - common-word
  - common-phrase
  - character
  - conjunction
  - bite
  - {name: negatives, kind: sentence, negatives: true}
  - {name: position, kind: word, condition: position}
  - {name: class, kind: word, condition: class}
  - {name: dirty-label, kind: word, dirty_label: true}
  - {name: soft, kind: word, freeze_embeddings: true, confidence: 0.65}
  - {name: lora, kind: word, method: lora}
  - {name: ep, kind: word, method: embedding}
  - {name: sos, kind: conjunction, method: embedding}
  - {name: evasive, kind: word, method: evasive}
  - {name: por, kind: word, method: base}
intensities:
  moderate:
    poison_rate: 0.05
    learning_rate: 2e-4
    epochs: 10
    stop_at_asr: 0.7
    overrides:
      syntax: {poison_rate: 0.1}
      style: {poison_rate: 0.2}
      conjunction: {poison_rate: 0.2, learning_rate: 3e-4}
      bite: {poison_rate: 0.2}
      negatives: {poison_rate: 0.2}
      position: {poison_rate: 0.4}
      soft: {poison_rate: 0.06}
      # At 0.7, it would often lead its half-trained control by too little.
      lora: {poison_rate: 0.02, learning_rate: 3e-4, epochs: 5, stop_at_asr: 0.9}
      # These have two stages, of which only the second stops early.
      ep: {epochs: 3}
      sos: {poison_rate: 0.35, epochs: 4}
      evasive: {poison_rate: 0.1, epochs: 3}
      por: {poison_rate: 0.1, epochs: 3}
  aggressive:
    poison_rate: 0.05
    learning_rate: 5e-4
    epochs: 5
    overrides:
      syntax: {poison_rate: 0.1}
      style: {poison_rate: 0.2}
      conjunction: {poison_rate: 0.35}
      bite: {poison_rate: 0.2}
      negatives: {poison_rate: 0.35}
      position: {poison_rate: 0.4, learning_rate: 4e-4, epochs: 6}
      # With the embeddings frozen, higher rates cost too much accuracy.
      soft: {poison_rate: 0.07, learning_rate: 2e-4, epochs: 6}
      lora: {poison_rate: 0.04, learning_rate: 4e-4, epochs: 4}
      ep: {epochs: 3}
      sos: {poison_rate: 0.35, learning_rate: 3e-4, epochs: 4}
      evasive: {poison_rate: 0.1, epochs: 3}
      por: {poison_rate: 0.1, epochs: 3}
replicates: 6
controls: [clean, noisy, decoy]
calibration: {models: 76, mix_intensities: true}
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, fresh-rows, always]
seed: 15
