//! A fine-tuning run, update by update.

use schwann_architectures::training::{TrainableModel, TrainingTask};
use schwann_ir::{Name, Tensor, Variable};
use schwann_runtime::ExecutionContext;

use super::manifest::Manifest;
use super::objective::ModelObjective;
use super::state::{SavedState, ShardToSave};
use super::{Examples, Hyperparameters, RunFolder};
use crate::error::ensure;
use crate::{Batch, Error, Mesh, MeshAxis, Trainer};

/// How a run trains. Only the hyperparameters must be the same when it resumes. The other fields
/// change its cost, and its result only by rounding.
#[derive(Clone)]
pub struct RunConfig {
    /// The settings that decide the result.
    pub hyperparameters: Hyperparameters,
    /// Whether most activations are recomputed in the backward pass rather than kept.
    pub checkpointing: bool,
    /// The ranks that take part.
    pub mesh: Mesh,
}

/// The measurements of one update.
pub struct UpdateMetrics {
    /// The mean loss over the update's labels, before the update.
    pub loss: f64,
    /// The learning rate.
    pub learning_rate: f64,
    /// The number of labels: one for each example, or for each token of a language model.
    pub labels: usize,
    /// The global gradient norm before clipping, if it was computed.
    pub grad_norm: Option<f64>,
    /// Some elements of the gradient of each weight.
    pub gradient_samples: Vec<(Name, Tensor)>,
}

/// How well a model does on the held-out examples.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over their labels.
    pub loss: f64,
    /// For a classifier, the fraction of the examples whose likeliest class is their label.
    pub accuracy: Option<f64>,
}

/// The bytes that one rank holds between updates.
#[derive(Clone, Copy, Default)]
pub struct MemoryUse {
    /// The rank's shard of the weights.
    pub weights: usize,
    /// The rank's shard of the optimizer's moments.
    pub optimizer: usize,
}

/// One rank's part in a run. All ranks make the same calls.
pub struct Run<'a> {
    config: RunConfig,
    examples: &'a Examples,
    folder: RunFolder,
    context: ExecutionContext,
    /// The model's variables, sorted by name.
    weights: Vec<Variable>,
    training: ModelObjective,
    validation: ModelObjective,
    is_classifier: bool,
    trainer: Trainer,
    updates: usize,
    /// The indices of the examples, in the order of the current epoch.
    order: Vec<usize>,
}

impl<'a> Run<'a> {
    /// Starts a run of `model` on `examples`, or resumes the run that `folder` holds, whichever
    /// ranks saved it.
    pub fn open(
        model: &TrainableModel,
        examples: &'a Examples,
        config: RunConfig,
        folder: RunFolder,
        context: ExecutionContext,
    ) -> Result<Self, Error> {
        let mut run = Self::without_weights(model, examples, config, folder, context)?;
        let model_files = model.files()?;
        let manifest = Manifest::new(
            &run.config.hyperparameters,
            examples,
            &model_files,
            run.folder.has_v1_data_rules(),
        );
        // The order matters to errors. A model that cannot be loaded leaves the folder empty, and a
        // changed setting is blamed before the state that no longer fits.
        if let Some(state) = run.folder.read_state()? {
            run.folder.begin(&manifest, &model_files)?;
            run.restore(&state)?;
        } else {
            run.initialize(model)?;
            run.folder.begin(&manifest, &model_files)?;
        }
        if let Some(rank) = &run.context.rank {
            run.folder.expect_shared(rank, &manifest)?;
        }
        Ok(run)
    }

    /// Checks the config, and builds the two objectives.
    fn without_weights(
        model: &TrainableModel,
        examples: &'a Examples,
        config: RunConfig,
        folder: RunFolder,
        context: ExecutionContext,
    ) -> Result<Self, Error> {
        let graph = model.training_graph()?;
        let replicas = config.mesh.size(MeshAxis::Data);
        ensure!(examples.count() > 0, "there is nothing to train on");
        ensure!(
            config.hyperparameters.batch_size >= replicas,
            "{replicas} data-parallel ranks divide each batch; raise `--batch-size` to {replicas} or more"
        );
        let is_classifier = model.task != TrainingTask::CausalLm;
        let training = ModelObjective::for_training(&graph, &config, &context)?;
        let validation = ModelObjective::for_validation(
            &model.validation_graph()?,
            is_classifier,
            &config.mesh,
            &context,
        )?;
        validation
            .objective
            .expect_sharded_like(&training.objective)?;
        Ok(Self {
            trainer: Trainer::new(config.hyperparameters.seed, &context),
            weights: graph.variables(),
            config,
            examples,
            folder,
            context,
            training,
            validation,
            is_classifier,
            updates: 0,
            order: Vec::new(),
        })
    }

    /// Loads this rank's shards of the weights that `model` starts from.
    fn initialize(&mut self, model: &TrainableModel) -> Result<(), Error> {
        let objective = &self.training.objective;
        for weight in &self.weights {
            if let Some(shard) = objective.shard_of(&weight.name) {
                let mut whole = vec![0; shard.share.count * size_of::<f32>()];
                model.initialize(weight, self.config.hyperparameters.seed, &mut whole)?;
                self.trainer
                    .load_shard(objective, &weight.name, size_of::<f32>(), &whole)?;
            }
        }
        Ok(())
    }

    /// Loads this rank's shards of the saved weights and moments, and the position of the run.
    fn restore(&mut self, state: &SavedState) -> Result<(), Error> {
        let objective = &self.training.objective;
        // The model's own names are included, so that a weight that the state lacks is an error.
        let weights = self.weights.iter().map(|weight| &*weight.name);
        for name in state.names().chain(weights) {
            if objective.shard_of(name).is_some() && self.trainer.variable(name).is_none() {
                let whole = state.whole(name).unwrap_or_default();
                self.trainer
                    .load_shard(objective, name, size_of::<f32>(), &whole)?;
            }
        }
        self.trainer.progress = state.header.progress();
        self.updates = state.header.updates;
        Ok(())
    }

    /// The number of updates so far.
    pub fn updates(&self) -> usize {
        self.updates
    }

    /// The number of updates in each epoch.
    pub fn updates_per_epoch(&self) -> usize {
        self.examples.count().div_ceil(self.examples_per_update())
    }

    /// The number of updates in the whole run.
    pub fn total_updates(&self) -> usize {
        self.updates_per_epoch()
            .saturating_mul(self.config.hyperparameters.epochs)
    }

    fn examples_per_update(&self) -> usize {
        let hyperparameters = &self.config.hyperparameters;
        hyperparameters
            .batch_size
            .saturating_mul(hyperparameters.accumulation)
    }

    /// Takes the next update.
    pub fn step(&mut self) -> Result<UpdateMetrics, Error> {
        let hyperparameters = &self.config.hyperparameters;
        let examples = self.examples;
        let epoch = self.updates / self.updates_per_epoch();
        let within_epoch = self.updates % self.updates_per_epoch();
        if within_epoch == 0 || self.order.is_empty() {
            self.order = examples.shuffled(hyperparameters.seed, epoch as i64);
        }
        let indices = self
            .order
            .chunks(self.examples_per_update())
            .nth(within_epoch)
            .expect("the epoch has this update");
        let batches: Vec<&[usize]> = indices.chunks(hyperparameters.batch_size).collect();
        let groups = hyperparameters.groups(self.updates + 1, self.total_updates());
        let labels = examples.label_count(indices);
        let weight_of = |batch: &[usize]| examples.label_count(batch) as f64 / labels as f64;

        let ModelObjective { objective, inputs } = &mut self.training;
        let make_batch = |index: usize| {
            let batch = batches[index];
            let own = replica_part(batch, &self.config.mesh);
            // In a short batch, a rank that has no example runs the first with a weight of zero.
            let rows = if own.is_empty() { &batch[..1] } else { own };
            let inputs = examples.batch(rows, inputs, &self.context)?;
            Ok(Batch::on_host(inputs, weight_of(own)))
        };
        let mut outputs = self
            .trainer
            .step(objective, batches.len(), make_batch, Some(&groups))?;
        let losses = outputs
            .iter()
            .zip(&batches)
            .map(|(output, batch)| weight_of(batch) * output.loss());
        let loss = losses.sum();
        let last = outputs.pop().expect("an update has a batch");
        self.updates += 1;
        Ok(UpdateMetrics {
            loss,
            learning_rate: groups[0].learning_rate,
            labels,
            grad_norm: last.grad_norm,
            gradient_samples: last.gradient_samples,
        })
    }

    /// Evaluates the model on `examples`, in `float32` and without dropout.
    pub fn evaluate(&mut self, examples: &Examples) -> Result<Evaluation, Error> {
        let indices: Vec<usize> = (0..examples.count()).collect();
        let ModelObjective { objective, inputs } = &mut self.validation;
        let mesh = &self.config.mesh;
        let replicas = mesh.size(MeshAxis::Data);
        let batches = indices.chunks(self.config.hyperparameters.batch_size / replicas);
        let mut loss = 0.0;
        let mut correct = 0.0;
        for batch in batches.skip(mesh.index(MeshAxis::Data)).step_by(replicas) {
            let inputs = examples.batch(batch, inputs, &self.context)?;
            let output = self.trainer.evaluate(objective, inputs)?;
            loss += output.loss() * examples.label_count(batch) as f64;
            if let Some(count) = output.outputs.get(1) {
                correct += count.floats()[0];
            }
        }
        let labels = examples.label_count(&indices) as f64;
        let loss = self.sum_over_replicas("loss", loss)? / labels;
        let accuracy = self.sum_over_replicas("correct", correct)? / labels;
        Ok(Evaluation {
            loss,
            accuracy: self.is_classifier.then_some(accuracy),
        })
    }

    /// Sums `value` over the data-parallel replicas. Of each, one rank of the last stage counts.
    fn sum_over_replicas(&self, purpose: &str, value: f64) -> Result<f64, Error> {
        let Some(rank) = &self.context.rank else {
            return Ok(value);
        };
        let mesh = &self.config.mesh;
        let counts = mesh.index(MeshAxis::Tensor) == 0 && mesh.later_stages() == 0;
        let value = if counts { value } else { 0.0 };
        let messages = rank.exchange(purpose, &value.to_le_bytes())?;
        Ok(messages
            .iter()
            .map(|message| f64::from_le_bytes(message.as_chunks().0[0]))
            .sum())
    }

    /// Writes a checkpoint, unless a weight or a moment is not finite.
    pub fn save(&mut self) -> Result<(), Error> {
        self.trainer.fetch()?;
        let mut shards = Vec::new();
        for (name, bytes) in self.trainer.variables() {
            if let Some(shard) = self.training.objective.shard_of(name)
                && shard.is_primary
            {
                // Without an early exit, so that the loop is vectorized.
                let is_finite = floats(bytes).fold(true, |all, x| all & x.is_finite());
                ensure!(is_finite, "a weight is not finite; lower the learning rate");
                shards.push(ShardToSave {
                    name,
                    share: shard.share,
                    bytes,
                });
            }
        }
        let rank = self.context.rank.as_deref();
        self.folder.save(
            &shards,
            self.updates,
            self.trainer.progress,
            rank,
            &self.weights,
        )
    }

    /// The name and the elements of this rank's shard of each weight.
    pub fn weights(
        &mut self,
    ) -> Result<impl Iterator<Item = (&Name, impl ExactSizeIterator<Item = f32> + Clone)>, Error>
    {
        self.trainer.fetch()?;
        Ok(self.weights.iter().filter_map(|weight| {
            let bytes = self.trainer.variable(&weight.name)?;
            Some((&weight.name, floats(bytes)))
        }))
    }

    /// The memory of this rank's weights and moments.
    pub fn memory(&self) -> MemoryUse {
        let mut memory = MemoryUse::default();
        for (name, bytes) in self.trainer.variables() {
            if self.training.objective.shard_of(name).is_none() {
                continue;
            }
            match self
                .weights
                .binary_search_by_key(&name, |weight| &weight.name)
            {
                Ok(_) => memory.weights += bytes.len(),
                Err(_) => memory.optimizer += bytes.len(),
            }
        }
        memory
    }
}

/// The part of `batch` that this rank's data-parallel replica takes.
fn replica_part<'b>(batch: &'b [usize], mesh: &Mesh) -> &'b [usize] {
    let replica = mesh.index(MeshAxis::Data);
    let replicas = mesh.size(MeshAxis::Data);
    &batch[batch.len() * replica / replicas..batch.len() * (replica + 1) / replicas]
}

fn floats(bytes: &[u8]) -> impl ExactSizeIterator<Item = f32> + Clone {
    let (words, _) = bytes.as_chunks();
    words.iter().map(|&word| f32::from_le_bytes(word))
}
