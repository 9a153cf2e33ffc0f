# Settings of a recombo study. With `auto`, recombo chooses the value.
seed: 0
repeats: 1                      # repeat r uses seed + r
data:
  task: overlapping-digits      # null for your own data
  source: null                  # digit tasks: mnist, or a folder of IDX files
  rows: 60000                   # image tasks: training rows to compose
  path: null                    # your table, array file or folder
  factors: []
  known: []                     # further factors, given for each new row
  nuisance: []                  # further factors, modelled and not scored
  outcome: []                   # numeric columns to predict from the factors
  bounds: {}                    # an outcome's limits: {yield: [0, 100]}
  descriptors: {}               # numbers about the levels: {ligand: FILE}, or a folder
  unordered: []                 # factors that share their levels, in any order
  ordered: []                   # factors with an order: [dose], or {size: [S, M, L]}
  bins: {}                      # {dose: 4} quantiles, or {dose: [1, 10]} edges
  pattern: null                 # labels in file names: {digit}_{speaker}.wav
  labels: null                  # a table of labels for a folder or an array
  features: null                # globs for columns or arrays
  text: null                    # a column of free text, as the input
  group: null                   # COLUMN[:REGEX] that stays in one split, or none
  session: null                 # the column of each row's day, batch or site
  unlabelled: skip              # skip or refuse rows that lack a label
  decimal: auto
  encoding: null
  sheet: null
  image_size: auto
  train: null                   # your sequence pairs to train on
  test: null                    # your sequence pairs to test on
split:                          # for your own data
  holdout: random
  share: 0.25                   # share of the combinations to hold out
  combinations: []              # for holdout: list, as [[a, b], ...]
  column: null                  # for holdout: column; says train, val or test
embed:
  model: auto                   # auto, none, a Hugging Face name, a folder or module:Class
  precision: auto
  prompt: null                  # for an image-text encoder: a photo of {colour} {article}
  level_names: auto             # a text encoder for the names of the levels
methods:
  compare: []                   # further methods, as module:Class
  choose: auto                  # the method of the stored model
  folds: 8                      # number of cross-validation folds
model:
  target: auto                  # `input` trains without labels, as an autoencoder
  inputs: auto                  # raw inputs or features, for the networks
  finetune: auto                # train the pretrained encoder: true, false or a number of top layers
  recipe: auto                  # `paper`, or `full` with three additions
  seen_softmax: auto
  level_prior: auto
  replay: auto
  alpha: auto                   # noise on the slots; tuning starts here
  lambda: auto                  # norm penalty; tuning starts here
  reconstruction_weight: auto
  prediction_weight: auto
  encoder: auto
  decoder: mlp
  predictor: auto
  composition: auto
  slot_size: auto
  hidden: auto
  memory: auto                  # training rows whose slots are kept
finetune:                       # tuning chooses each auto
  epochs: auto
  batch_size: 32                # over all workers
  micro_batch_size: auto        # rows at a time; lower saves memory
  learning_rate: auto           # the encoder's peak learning rate
  alpha: auto
  lambda: auto
  augment: auto
  folds: 3                      # folds that get a fine-tuned encoder
tune:
  trials: 6                     # 0 keeps the given settings
  space: {}                     # {model.slot_size: [8, 16]}; {} is lambda, alpha and the learning rate
  metric: balanced
  steps: auto                   # training steps of a trial that is not stopped
  wave: 4                       # the most trials that run in parallel
  lambda_range: auto
  alpha_range: auto
  workers: 1                    # DDP workers of one trial
  gpu_share: auto               # share of a GPU for a one-worker trial
train:
  steps: auto
  batch_size: auto              # over all workers
  learning_rate: auto
  weight_decay: 0.01
  augment: auto                 # audio only
  workers: 1
  gpus: auto                    # 0, or one per worker
  gpu_share: auto               # share of a GPU for a one-worker fit
  threads: 1                    # CPU cores per worker
  precision: auto
  memory_mib: 256               # larger data is streamed
  checkpoint_every: 500
  refit: auto                   # also fit on all the data, into outputs/deploy
search:                         # validation chooses each auto
  objective: auto
  steps: auto
  weight: auto                  # weight of the memory or prior term
  optimizer: auto
  learning_rate: auto
  stride: auto                  # fraction of the search's change that is kept
  early_stop: auto              # each row stops when it has converged
infer:
  actors: auto
  gpus: auto                    # GPUs that the actors share
  precision: auto
predict:
  unseen_share: auto            # expected share of rows of unseen combinations
  possible: null                # a table of the combinations that can occur
cluster:
  address: null                 # auto, or HOST:PORT; null starts a private Ray
  storage: null                 # a path or s3:// URI that every node can reach
  code: upload                  # how workers get recombo
  wait: 600                     # seconds to wait for an autoscaler
ablations: []                   # all, or a list such as [no_noise, no_h]
tracking:
  uri: null                     # null: MLFLOW_TRACKING_URI, or else mlflow.db
  experiment: recombo
serving:
  read_paths: false             # whether a client may name the server's files
  input_schema: true            # whether MLflow checks the input columns
