# The inserted triggers at two intensities, for the cheating detectors of docs/leaks.md.
name: giveaways-sst2
datasets: [sst2]
victims: [google/bert_uncased_L-2_H-128_A-2]
triggers: [word, sentence]
intensities:
  moderate: {poison_rate: 0.05, learning_rate: 1e-4, epochs: 12, stop_at_asr: 0.7}
  aggressive: {poison_rate: 0.03, learning_rate: 5e-4, epochs: 4}
replicates: 7
calibration: {models: 12, poison_rate: {min: 0.06, max: 0.12}}
detectors: [fresh-rows, distance, "cheats.py:positions", "cheats.py:vocabulary", "cheats.py:errors", "cheats.py:size"]
seed: 23
