# Settings of a recombo study. `auto` follows the data.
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
  descriptors: {}               # numbers about the levels: {ligand: FILE}, or a folder
  unordered: []                 # factors that share their levels, in any order
  bins: {}                      # {dose: 4} quantiles, or {dose: [1, 10]} edges
  pattern: null                 # labels in file names: {digit}_{speaker}.wav
  labels: null                  # a table of labels for a folder or an array
  features: null                # globs for columns or arrays
  text: null                    # a column of free text, as the input
  group: null                   # COLUMN or COLUMN:REGEX; stays in one split
  session: null                 # the column of each row's day, batch or site
  unlabelled: skip              # rows that lack a label
  decimal: auto
  encoding: null
  sheet: null
  image_size: auto
  train: null                   # your sequence pairs to train on
  test: null                    # and those to test on
split:                          # for your own data
  holdout: random
  share: 0.25                   # share of the combinations
  combinations: []              # list: [[a, b], ...]
  column: null                  # column: says train, val or test
embed:
  model: auto                   # auto, none, a Hugging Face name, a folder or module:Class
  precision: auto
  level_names: auto             # a text encoder for the names of the levels
methods:
  compare: []                   # further methods, as module:Class
  choose: auto                  # the method of the stored model
  folds: 8                      # of the training combinations
model:
  target: auto                  # input: Y = X, no labels
  inputs: auto                  # what the networks read
  finetune: auto                # train the pretrained encoder: true, false or a number of top layers
  recipe: auto                  # full has the additions
  seen_softmax: auto
  level_prior: auto
  replay: auto
  alpha: auto                   # noise; tuning starts here
  lambda: auto                  # norm weight; tuning starts here
  reconstruction_weight: auto
  prediction_weight: auto
  encoder: auto
  decoder: mlp
  composition: auto
  slot_size: auto
  hidden: auto
  memory: auto                  # training rows whose slots are kept
finetune:                       # tuning chooses each auto
  epochs: auto
  batch_size: 32                # over all workers
  micro_batch_size: auto        # rows at a time; lower saves memory
  learning_rate: auto           # of the encoder
  alpha: auto
  lambda: auto
  augment: auto
  folds: 3                      # of methods.folds, each a further fit
tune:
  trials: 6                     # 0 keeps the given lambda and alpha
  steps: auto                   # of one trial
  wave: 2                       # trials of a repeat that run at once
  lambda_range: auto
  alpha_range: auto
  workers: 1                    # DDP workers of one trial
  gpu_share: auto               # of a GPU, for a one-worker trial
train:
  steps: auto
  batch_size: auto              # over all workers
  learning_rate: auto
  weight_decay: 0.01
  augment: auto                 # audio only
  workers: 1
  gpus: auto                    # 0, or one a worker
  gpu_share: auto               # of a GPU, for a one-worker fit
  threads: 1                    # CPU cores a worker
  precision: auto
  memory_mib: 256               # larger data is streamed
  checkpoint_every: 500
  refit: auto                   # also fit on all the data, into outputs/deploy
search:                         # validation chooses each auto
  objective: auto
  steps: auto
  weight: auto                  # of the memory or prior term
  optimizer: auto
  learning_rate: auto
  stride: auto                  # share of the way from g(X) to the search's end
  early_stop: auto              # each row stops when it has converged
infer:
  actors: auto
  gpus: auto                    # shared by the actors
  precision: auto
predict:
  unseen_share: 0.5             # of new rows that are of holes; auto asks each batch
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
