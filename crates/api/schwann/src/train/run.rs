//! Carries out a [`FineTuning`]: loads the model and the data, starts the ranks, and runs the
//! training loop.

use std::ops::ControlFlow;
use std::time::Instant;

use schwann_architectures::training::TrainableModel;
use schwann_runtime::ExecutionContext;
use schwann_train::finetune::{
    self, Evaluation, Hyperparameters, LoadedData, Notice, Run, RunConfig, RunFolder,
};

use super::error::{TrainError, failed};
use super::tensorboard::TensorBoardLog;
use super::{DataSummary, Epoch, Event, FineTuning, Start, Summary, TrainingSetup, Update};
use crate::Error;
use crate::distributed::on_each_rank;
use crate::error::Cause;
use crate::hub::{self, Purpose};

type OnEvent<'a> = &'a mut dyn FnMut(Event) -> ControlFlow<()>;

/// Passes events to the user's callback, and remembers whether that has asked to stop.
struct Reporter<'a> {
    on_event: OnEvent<'a>,
    is_cancelled: bool,
}

impl Reporter<'_> {
    fn report(&mut self, event: Event) {
        self.is_cancelled |= (self.on_event)(event).is_break();
    }
}

pub(super) fn fine_tune(settings: &FineTuning, on_event: OnEvent) -> Result<Summary, Error> {
    let TrainingSetup { contexts, format } =
        TrainingSetup::new(&settings.options, settings.parallelism.ranks())?;
    let first = &contexts[0];
    // Before anything is downloaded.
    settings.parallelism.mesh_of(first)?;

    let preprocessor = match &settings.preprocessor {
        Some(model) => Some(hub::resolve(model, Purpose::Preprocessor)?.path),
        None => None,
    };
    let path = hub::resolve(&settings.model, Purpose::Training)?.path;
    let (model, model_files) =
        schwann_os::watching(|| TrainableModel::open(&path, preprocessor.as_deref()));
    let mut model = model.map_err(failed)?;
    let folder = if is_rank_zero(first) {
        RunFolder::open(&settings.output, settings.resumes).map_err(failed)?
    } else {
        RunFolder::attach(&settings.output)
    };
    let mut reporter = Reporter {
        on_event,
        is_cancelled: false,
    };
    let seed = settings.hyperparameters.seed;
    let mut notify = |notice: Notice| reporter.report(event_of(notice));
    let data = finetune::load(
        &settings.dataset,
        &mut model,
        &folder,
        seed,
        first,
        &mut notify,
    )
    .map_err(failed)?;

    let take_part = |context: &ExecutionContext, folder: RunFolder, reporter: Option<Reporter>| {
        let _on_its_cores = context.placement.enter();
        let config = RunConfig {
            hyperparameters: Hyperparameters {
                auto_cast_type: format,
                ..settings.hyperparameters.clone()
            },
            checkpointing: settings.checkpointing,
            mesh: settings.parallelism.mesh_of(context)?,
        };
        let ranks = config.mesh.count();
        let (run, state_files) = schwann_os::watching(|| {
            Run::open(&model, &data.training, config, folder, context.clone())
        });
        // An overwritten file is the cause of any other error. From here on the run has its own
        // copy of the weights.
        model_files.check().map_err(Cause::Overwritten)?;
        state_files.check().map_err(Cause::Overwritten)?;
        let mut training = TrainingLoop {
            settings,
            data: &data,
            run: run.map_err(failed)?,
            reporter: reporter.filter(|_| is_rank_zero(context)),
        };
        training.introduce(model.has_new_head(), ranks);
        training.finish()
    };
    on_each_rank(
        contexts,
        |context| take_part(context, folder, Some(reporter)),
        |context| take_part(context, RunFolder::attach(&settings.output), None),
    )
}

fn is_rank_zero(context: &ExecutionContext) -> bool {
    context.rank.as_ref().is_none_or(|rank| rank.index() == 0)
}

fn event_of(notice: Notice<'_>) -> Event<'_> {
    match notice {
        Notice::Note(note) => Event::Note(note),
        Notice::Warning(warning) => Event::Warning(warning),
        Notice::BadExamples { problems, skipped } => Event::BadExamples { problems, skipped },
    }
}

/// One rank's loop over the updates of a run.
struct TrainingLoop<'a, 'r> {
    settings: &'a FineTuning,
    data: &'a LoadedData,
    run: Run<'a>,
    /// Only rank 0 reports, and writes the TensorBoard log.
    reporter: Option<Reporter<'r>>,
}

impl TrainingLoop<'_, '_> {
    fn report(&mut self, event: Event) {
        if let Some(reporter) = &mut self.reporter {
            reporter.report(event);
        }
    }

    fn data_summary(&self) -> DataSummary {
        DataSummary {
            examples: self.data.training.count(),
            held_out: self.data.held_out.count(),
            classes: self.data.classes.clone(),
            truncated: self.data.truncated.clone(),
        }
    }

    /// Reports the data, what looks like a mistake in the settings, and the start.
    fn introduce(&mut self, has_new_head: bool, ranks: usize) {
        let hyperparameters = &self.settings.hyperparameters;
        let data = self.data_summary();
        self.report(Event::Data(&data));
        if let Some(first) = data.truncated.first() {
            let truncated = data.truncated.len();
            let texts = data.examples + data.held_out;
            let noun = if texts == 1 { "text" } else { "texts" };
            self.report(Event::Warning(&format!(
                "truncated {truncated} of {texts} {noun} to the length limit, the first at {first}; `--no-truncate` makes that an error"
            )));
        }
        if has_new_head && self.run.updates() == 0 {
            self.report(Event::Note(
                "the model gets a new head, for the labels of the data",
            ));
        }
        if hyperparameters.warmup > self.run.total_updates() {
            self.report(Event::Warning(
                "`--warmup` is longer than the run, which so never reaches the learning rate",
            ));
        }
        if self.settings.parallelism.pp_degree > hyperparameters.accumulation {
            self.report(Event::Warning("the stages mostly wait for each other; raise `--accumulation` to several times `--pp-degree`"));
        }
        self.report(Event::Start(Start {
            total_updates: self.run.total_updates(),
            done_updates: self.run.updates(),
            ranks,
        }));
    }

    /// Takes the remaining updates.
    fn finish(mut self) -> Result<Summary, Error> {
        let validation = if self.run.updates() < self.run.total_updates() {
            self.train()?
        } else {
            // The run may have been killed between the state and the weights of its last
            // checkpoint.
            self.run.save().map_err(failed)?;
            self.report(Event::Saved {
                updates: self.run.updates(),
            });
            self.evaluate()?
        };
        let memory = self.run.memory();
        Ok(Summary {
            data: self.data_summary(),
            updates: self.run.updates(),
            validation,
            weight_bytes: memory.weights,
            optimizer_bytes: memory.optimizer,
        })
    }

    /// The training loop. Returns the evaluation after the last epoch.
    fn train(&mut self) -> Result<Option<Evaluation>, Error> {
        let mut log = None;
        if self.reporter.is_some() {
            let folder = self.settings.output.join("logs");
            log = Some(TensorBoardLog::create(folder, self.run.updates())?);
        }
        let mut saved = self.run.updates();
        let mut losses = Vec::new();
        let mut validation = None;
        for number in saved + 1..=self.run.total_updates() {
            if self
                .reporter
                .as_ref()
                .is_some_and(|reporter| reporter.is_cancelled)
            {
                return Err(TrainError::Cancelled(number - 1).into());
            }
            let start = Instant::now();
            let metrics = self
                .run
                .step()
                .map_err(|error| self.stopped(number, saved, error))?;
            let update = Update {
                number,
                loss: metrics.loss,
                learning_rate: metrics.learning_rate,
                grad_norm: metrics.grad_norm,
                throughput: metrics.labels as f64 / start.elapsed().as_secs_f64(),
            };
            if let Some(log) = &mut log {
                log.write_update(&update, &metrics.gradient_samples, &mut self.run)?;
            }
            self.report(Event::Update(update));
            losses.push(update.loss);

            let ends_epoch = number.is_multiple_of(self.run.updates_per_epoch());
            if ends_epoch {
                validation = self.evaluate()?;
                if let Some(log) = &mut log
                    && let Some(validation) = validation
                {
                    log.write_validation(number, validation)?;
                }
                self.report(Event::Epoch(Epoch {
                    number: number / self.run.updates_per_epoch(),
                    loss: losses.iter().sum::<f64>() / losses.len() as f64,
                    validation,
                }));
                losses.clear();
            }
            if ends_epoch || number.is_multiple_of(self.settings.save_every) {
                self.run
                    .save()
                    .map_err(|error| self.stopped(number, saved, error))?;
                saved = number;
                self.report(Event::Saved { updates: saved });
            }
        }
        Ok(validation)
    }

    fn evaluate(&mut self) -> Result<Option<Evaluation>, Error> {
        let held_out = &self.data.held_out;
        if held_out.count() == 0 {
            return Ok(None);
        }
        self.run.evaluate(held_out).map(Some).map_err(failed)
    }

    /// The `error` of an `update`, with the checkpoint that the user is left with.
    fn stopped(&self, update: usize, saved: usize, error: schwann_train::Error) -> TrainError {
        if saved == 0 {
            return TrainError::StoppedUnsaved { update, error };
        }
        TrainError::Stopped {
            update,
            folder: self.settings.output.clone(),
            saved,
            error,
        }
    }
}
