"""Every name of Lightning's that we rely on and that is not its public API, in one place for when a release moves one.

``Private(root, path)`` is an attribute at a dotted ``path``, and ``root`` says what kind of object or which module has
it. ``NAME.of(x)`` reads it from ``x``. ``base/internals.py`` has the private names of other libraries.
"""

from lightning_steptime.base.internals import Private

# Lightning's Trainer
LOOPS = {stage: Private("Trainer", f"{stage}_loop") for stage in ("fit", "validate", "test", "predict")}
EPOCH_LOOP = Private("Trainer", "fit_loop.epoch_loop")
FITS_VALIDATION_LOOP = Private("Trainer", "fit_loop.epoch_loop.val_loop")
LOGGING_STEP = Private("Trainer", "fit_loop.epoch_loop._batches_that_stepped")
SHOULD_ACCUMULATE = Private("Trainer", "fit_loop.epoch_loop._should_accumulate")
BATCH_PROGRESS = Private("Trainer", "fit_loop.epoch_loop.batch_progress")
BATCHES_PROCESSED = Private("Trainer", "fit_loop.epoch_loop.batch_progress.current.processed")
SCHEDULER_CALLS = Private("Trainer", "fit_loop.epoch_loop.scheduler_progress.total.completed")
EPOCHS_PROCESSED = Private("Trainer", "fit_loop.epoch_progress.current.processed")
SET_UP_TRAINING_DATA = Private("Trainer", "fit_loop.setup_data")
START_TRAINING_ITERATOR = Private("Trainer", "fit_loop.epoch_loop.on_run_start")
END_TRAINING_BATCH = Private("Trainer", "fit_loop.epoch_loop.on_advance_end")
END_TRAINING_EPOCH = Private("Trainer", "fit_loop.on_advance_end")
RUN_STAGE = Private("Trainer", "_run_stage")
CALLBACK_METRICS = Private("Trainer", "_logger_connector._callback_metrics")
PREDICTIONS = Private("Trainer", "predict_loop._predictions")
CHECKPOINT_IO = Private("Trainer", "strategy._checkpoint_io")
TRAINING_RESULTS = Private("Trainer", "fit_loop.epoch_loop._results")
LOGGED_METRICS = Private("Trainer", "_logger_connector._logged_metrics")
PREPARE_DATA = Private("Trainer", "_data_connector.prepare_data")

# Its loops
COMBINED_LOADER = Private("Loop", "_combined_loader")
DATA_FETCHER = Private("Loop", "_data_fetcher")
RUN_EVALUATION = Private("EvaluationLoop", "run")
START_EVALUATION_ITERATOR = Private("EvaluationLoop", "reset")
EVALUATE_BATCH = Private("EvaluationLoop", "_evaluation_step")
PREDICT_BATCH = Private("PredictionLoop", "_predict_step")
LOADER_ITERATOR = Private("EvaluationLoop", "_combined_loader._iterator")
LOADER_INDEX = Private("SequentialIterator", "_iterator_idx")
BATCH_FUNCTIONS = ("advance", EVALUATE_BATCH.name, PREDICT_BATCH.name)  # each has a variable `batch`

# Its other parts
LOGS_HPARAMS = Private("Module", "_log_hyperparams")
SAVED_HPARAMS = "_hparams_initial"  # an attribute that `save_hyperparameters` sets
LOGGER_PREFIX = Private("TensorBoardLogger", "_prefix")
OPEN_EVENT_FILE = Private("SummaryWriter", "_get_file_writer")
SWA_EPOCHS = Private("StochasticWeightAveraging", "_max_epochs")
CONFIGURE_LAUNCHER = Private("DDPStrategy", "_configure_launcher")
STEP_FETCHER_CLASS = Private("pytorch_lightning.loops.fetchers", "_DataLoaderIterDataFetcher")
SPAWN_LAUNCHER_CLASS = Private("pytorch_lightning.strategies.launchers", "_MultiProcessingLauncher")
XLA_LAUNCHER_CLASS = Private("pytorch_lightning.strategies.launchers", "_XLALauncher")

# What it tells its profiler, besides "[Kind]Class.hook" for each hook
EPOCH_ACTION = "run_training_epoch"
BATCH_ACTION = "run_training_batch"
FETCH_ACTIONS = {"fit": "train_dataloader_next", "validate": "val_next", "test": "test_next", "predict": "predict_next"}
