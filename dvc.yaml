stages:
  generate:
    cmd: recombo stage generate
    params: [seed, repeats, data, split, embed.prompt]
    deps:
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/steps/prepare.py
    outs: [data/splits, data/repeats, data/audit.json, outputs/inputs.json]
  embed:
    cmd: recombo stage embed
    params: [data, embed.model, embed.precision]
    deps:
      - outputs/inputs.json
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/steps/prepare.py
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
    outs: [outputs/embed]
  project:
    cmd: recombo stage project
    params:
      - seed
      - repeats
      - data.task
      - data.path
      - data.train
      - data.outcome
      - split.holdout
      - train.memory_mib
      - model.target
      - model.inputs
      - model.encoder
      - model.decoder
      - model.composition
      - train.augment
      - methods.folds
    deps:
      - data/splits
      - data/repeats
      - outputs/embed
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
    outs: [outputs/project]
  tune:
    cmd: recombo stage tune
    params:
      - seed
      - repeats
      - split.holdout
      - train.memory_mib
      - model.target
      - model.recipe
      - model.seen_softmax
      - model.level_prior
      - model.replay
      - model.reconstruction_weight
      - model.prediction_weight
      - model.encoder
      - model.decoder
      - model.predictor
      - model.composition
      - model.slot_size
      - model.hidden
      - model.memory
      - train.steps
      - train.batch_size
      - train.learning_rate
      - train.weight_decay
      - train.augment
      - train.precision
      - model.alpha
      - model.lambda
      - tune
      - model.inputs
      - data
      - finetune
      - methods.folds
      - train.refit
      - model.finetune
    deps:
      - data/splits
      - data/repeats
      - data/audit.json
      - outputs/embed
      - outputs/project
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
    outs: [outputs/tune]
  finetune:
    cmd: recombo stage finetune
    params:
      - seed
      - repeats
      - split.holdout
      - train.memory_mib
      - model.target
      - model.inputs
      - model.encoder
      - model.decoder
      - model.composition
      - train.augment
      - data
      - model.memory
      - finetune
      - methods.folds
      - tune.space
      - train.weight_decay
      - train.precision
      - train.refit
    deps:
      - data/splits
      - data/repeats
      - data/audit.json
      - outputs/embed
      - outputs/project
      - outputs/tune/encoder
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
    outs: [outputs/finetune]
  train:
    cmd: recombo stage train
    params:
      - seed
      - repeats
      - data.task
      - data.path
      - data.train
      - data.outcome
      - split.holdout
      - model.target
      - model.recipe
      - model.seen_softmax
      - model.level_prior
      - model.replay
      - model.reconstruction_weight
      - model.prediction_weight
      - model.encoder
      - model.decoder
      - model.predictor
      - model.composition
      - model.slot_size
      - model.hidden
      - model.memory
      - tune.trials
      - tune.steps
      - model.alpha
      - model.lambda
      - train
      - ablations
    deps:
      - data/splits
      - data/repeats
      - data/audit.json
      - outputs/project
      - outputs/tune/networks
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
    outs: [outputs/train]
  baselines:
    cmd: recombo stage baselines
    params:
      - seed
      - repeats
      - data.task
      - data.path
      - data.train
      - data.outcome
      - split.holdout
      - train.memory_mib
      - model.target
      - model.recipe
      - model.seen_softmax
      - model.level_prior
      - model.replay
      - model.reconstruction_weight
      - model.prediction_weight
      - model.encoder
      - model.decoder
      - model.predictor
      - model.composition
      - model.slot_size
      - model.hidden
      - model.memory
      - train.steps
      - train.batch_size
      - train.learning_rate
      - train.weight_decay
      - train.augment
      - train.precision
      - tune.trials
      - tune.steps
      - tune.metric
      - methods
      - ablations
      - embed.prompt
    deps:
      - data/splits
      - data/repeats
      - outputs/embed
      - outputs/project
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
    outs: [outputs/baselines]
  infer:
    cmd: recombo stage infer
    params:
      - seed
      - repeats
      - data.task
      - data.path
      - data.train
      - data.outcome
      - split.holdout
      - train.memory_mib
      - model.target
      - model.recipe
      - model.seen_softmax
      - model.level_prior
      - model.replay
      - model.reconstruction_weight
      - model.prediction_weight
      - model.encoder
      - model.decoder
      - model.predictor
      - model.composition
      - model.slot_size
      - model.hidden
      - model.memory
      - train.steps
      - train.batch_size
      - train.learning_rate
      - train.weight_decay
      - train.augment
      - train.precision
      - tune.trials
      - tune.steps
      - search
      - infer
      - predict
      - methods
      - train.refit
      - ablations
      - embed.level_names
      - embed.prompt
    deps:
      - data/splits
      - data/repeats
      - data/audit.json
      - outputs/embed
      - outputs/project
      - outputs/tune
      - outputs/train
      - outputs/baselines
      - outputs/finetune
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
    outs:
      - outputs/infer
      - outputs/model:
          persist: true
      - outputs/deploy:
          persist: true
  evaluate:
    cmd: recombo stage evaluate
    params:
      - seed
      - repeats
      - data
      - split
      - embed
      - methods
      - model
      - finetune
      - tune
      - train
      - search
      - infer
      - predict
      - ablations
      - tracking
      - serving
    deps:
      - data/splits
      - data/repeats
      - data/audit.json
      - outputs/embed
      - outputs/project
      - outputs/tune
      - outputs/train
      - outputs/infer
      - outputs/model
      - outputs/deploy
      - pipeline/recombo/core
      - pipeline/recombo/data
      - pipeline/recombo/nn
      - pipeline/recombo/training
      - pipeline/recombo/backends/cluster
      - pipeline/recombo/backends/local.py
      - pipeline/recombo/backends/resources.py
      - pipeline/recombo/methods
      - pipeline/recombo/model
      - pipeline/recombo/steps
      - pipeline/recombo/report
    outs:
      - outputs/metrics.json:
          persist: true
      - outputs/report.html:
          persist: true
      - outputs/predictions.parquet:
          persist: true
      - outputs/method_predictions.parquet:
          persist: true
      - outputs/plots:
          persist: true
      - outputs/holes.csv:
          persist: true
      - outputs/examples.html:
          persist: true
    metrics: [outputs/summary.json]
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
