stages:
  generate:
    cmd: recombo stage generate
    params: [seed, repeats, data, split]
    deps:
      - pipeline/recombo/steps/generate.py
      - pipeline/recombo/core
      - pipeline/recombo/data
    outs: [data/splits, data/repeats, data/audit.json]
  tune:
    cmd: recombo stage tune
    params:
      - seed
      - repeats
      - model
      - tune
      - train.steps
      - train.batch_size
      - train.learning_rate
      - train.weight_decay
      - train.augment
      - train.precision
      - train.memory_mib
    deps:
      - data/splits
      - data/repeats
      - pipeline/recombo/steps/tune.py
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/models
      - pipeline/recombo/training
      - pipeline/recombo/search
      - pipeline/recombo/experiment
    outs: [outputs/tune]
  train:
    cmd: recombo stage train
    params: [repeats, train, ablations]
    deps:
      - data/splits
      - data/repeats
      - outputs/tune
      - pipeline/recombo/steps/train.py
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/models
      - pipeline/recombo/training
      - pipeline/recombo/search
      - pipeline/recombo/experiment
    outs: [outputs/train]
  infer:
    cmd: recombo stage infer
    params: [search, infer, ablations]
    deps:
      - data/splits
      - data/repeats
      - outputs/tune
      - outputs/train
      - pipeline/recombo/steps/infer.py
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/models
      - pipeline/recombo/training
      - pipeline/recombo/search
      - pipeline/recombo/experiment
      - pipeline/recombo/serving
    outs: [outputs/infer, outputs/model, outputs/deploy]
  baselines:
    cmd: recombo stage baselines
    params:
      - seed
      - repeats
      - model.target
      - model.recipe
      - model.encoder
      - model.decoder
      - model.slot_size
      - model.hidden
      - tune.trials
      - tune.steps
      - train.steps
      - train.batch_size
      - train.learning_rate
      - train.weight_decay
      - train.augment
      - train.precision
      - train.memory_mib
      - ablations
    deps:
      - data/splits
      - data/repeats
      - pipeline/recombo/steps/baselines.py
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/models
      - pipeline/recombo/training
      - pipeline/recombo/search
      - pipeline/recombo/experiment
    outs: [outputs/baselines]
  evaluate:
    cmd: recombo stage evaluate
    params: [search, infer, tracking]
    deps:
      - data/splits
      - data/repeats
      - data/audit.json
      - outputs/tune
      - outputs/train
      - outputs/infer
      - outputs/model
      - outputs/baselines
      - pipeline/recombo/steps/evaluate.py
      - pipeline/recombo/evaluation
      - pipeline/recombo/report
    outs: [outputs/predictions.parquet, outputs/report.html, outputs/plots]
    metrics: [outputs/metrics.json]
plots:
  - outputs/plots/methods.csv:
      template: bar_horizontal
      x: unseen
      y: method
  - outputs/plots/loss.csv:
      x: step
      y: loss
  - outputs/plots/search.csv:
      x: steps
      y: val_unseen
