//! One run, update by update.

use crate::{Axis, Batch, Mesh, Progress, Trainer};
use schwann_architectures::training::{Subject, TrainableModel};
use schwann_compiler::Share;
use schwann_ir::{Name, Tensor, Variable};
use schwann_runtime::{ExecutionContext, Lent, lend_zeros};
use serde_json::json;

use crate::finetune::objectives::Goal;
use crate::finetune::{Error, Examples, Execution, Folder, Settings, ensure};

/// What an update found.
pub struct Stepped {
    /// The mean over its labels, before it.
    pub loss: f64,
    /// Its learning rate.
    pub rate: f64,
    /// The number of its labels: one for each example, or for each token of a language model.
    pub targets: usize,
    /// The length of its gradients, if they were clipped.
    pub norm: Option<f64>,
    /// Some elements of the gradient of each weight.
    pub samples: Vec<(Name, Tensor)>,
}

/// How well a model does on some examples.
#[derive(Clone, Copy)]
pub struct Score {
    /// The mean over their labels.
    pub loss: f64,
    /// For a classifier, the share whose likeliest label is right.
    pub accuracy: Option<f64>,
}

/// One rank's part in a run that is under way. All ranks make the same calls.
pub struct Run<'a> {
    /// The updates so far.
    pub updates: usize,
    settings: Settings,
    examples: &'a Examples,
    /// The places of the examples in this epoch.
    order: Vec<usize>,
    folder: Folder,
    host: ExecutionContext,
    mesh: Mesh,
    trainer: Trainer,
    weights: Vec<Variable>,
    learning: Goal,
    validating: Goal,
    counts_hits: bool,
}

/// Memory with the `share` of `whole`.
fn holding(name: &str, share: &Share, whole: &[u8]) -> Result<Box<dyn Lent>, crate::Error> {
    if whole.len() != share.count * size_of::<f32>() {
        return Err(crate::Error::Misfit(name.into()));
    }
    let mut memory = lend_zeros(share.len() * size_of::<f32>())?;
    share.take(whole, (*memory).as_mut());
    Ok(memory)
}

impl<'a> Run<'a> {
    /// Goes on from what `folder` holds, if anything, whatever ranks saved that.
    pub fn new(
        trainee: &TrainableModel,
        examples: &'a Examples,
        settings: Settings,
        execution: Execution,
        mut folder: Folder,
        host: ExecutionContext,
    ) -> Result<Self, Error> {
        let model = trainee.graph(true)?;
        let replicas = execution.mesh.size(Axis::Data);
        ensure!(examples.count() > 0, "there is nothing to train on");
        ensure!(
            settings.batch_size >= replicas,
            "{replicas} data-parallel ranks divide each batch; raise `--batch-size` to {replicas} or more"
        );
        let weights = model.variables();
        let counts_hits = trainee.subject != Subject::Language;
        let learning = Goal::learning(&model, &settings, &execution, &host)?;
        let validating =
            Goal::validating(&trainee.graph(false)?, counts_hits, &execution.mesh, &host)?;
        validating
            .objective
            .expect_divided_as(&learning.objective)?;

        let mut description = json!(settings);
        let files = trainee.files()?;
        if !folder.has_first_reading() {
            description[crate::finetune::folder::READING] = 2.into();
        }
        description["data"] = examples.digest().into();
        let mut digest = blake3::Hasher::new();
        // Further chat templates, which lie in a folder of their own, have no bearing on a run.
        for (name, contents) in files.iter().filter(|(name, _)| !name.contains('/')) {
            digest.update(name.as_bytes()).update(contents);
        }
        description["model"] = digest.finalize().to_hex()[..32].into();

        let mut trainer = Trainer::new(settings.seed, &host);
        let state = folder.state()?;
        let share_of = |name: &str| {
            learning
                .objective
                .holding(name)
                .map(|holding| holding.share)
        };
        for (weight, share) in weights
            .iter()
            .filter(|_| state.is_none())
            .filter_map(|weight| Some((weight, share_of(&weight.name)?)))
        {
            let mut whole = vec![0; share.count * size_of::<f32>()];
            trainee.initialize(weight, settings.seed, &mut whole)?;
            trainer.insert(weight.name.clone(), holding(&weight.name, &share, &whole)?);
        }
        folder.begin(&description, &files)?;
        if let Some(state) = &state {
            for name in state
                .names()
                .chain(weights.iter().map(|weight| &*weight.name))
            {
                if let Some(share) = share_of(name).filter(|_| trainer.variable(name).is_none()) {
                    trainer.insert(
                        name.into(),
                        holding(name, &share, &state.whole(name).unwrap_or_default())?,
                    );
                }
            }
            let saved = &state.position;
            trainer.progress = Progress {
                steps: saved.batches,
                loss_scale: saved.loss_scale,
                calm_steps: saved.calm_steps,
                ..trainer.progress
            };
        }
        host.rank
            .iter()
            .try_for_each(|rank| folder.expect_shared(rank, &description))?;
        let updates = state.map_or(0, |state| state.position.updates);
        let mesh = execution.mesh;
        Ok(Self {
            updates,
            settings,
            examples,
            order: Vec::new(),
            folder,
            host,
            mesh,
            trainer,
            weights,
            learning,
            validating,
            counts_hits,
        })
    }

    /// The updates in each epoch.
    pub fn per_epoch(&self) -> usize {
        self.examples.count().div_ceil(self.per_update())
    }

    /// Those of the whole run.
    pub fn total(&self) -> usize {
        self.per_epoch().saturating_mul(self.settings.epochs)
    }

    fn per_update(&self) -> usize {
        self.settings
            .batch_size
            .saturating_mul(self.settings.accumulation)
    }

    /// Makes the next update.
    pub fn step(&mut self) -> Result<Stepped, Error> {
        let epoch = self.updates / self.per_epoch();
        let within = self.updates % self.per_epoch();
        if within == 0 || self.order.is_empty() {
            self.order = self.examples.shuffled(self.settings.seed, epoch as i64);
        }
        let places = self
            .order
            .chunks(self.per_update())
            .nth(within)
            .expect("the epoch has this update");
        let groups = self.settings.groups(self.updates + 1, self.total());
        let targets = self.examples.targets(places);
        let batches: Vec<_> = places.chunks(self.settings.batch_size).collect();
        let Goal { objective, inputs } = &mut self.learning;
        let share_of = |batch: &[usize]| self.examples.targets(batch) as f64 / targets as f64;
        let mesh = &self.mesh;
        let batch = |turn: usize| {
            let bound = |replica: usize| batches[turn].len() * replica / mesh.size(Axis::Data);
            let own =
                &batches[turn][bound(mesh.place(Axis::Data))..bound(mesh.place(Axis::Data) + 1)];
            // In a short batch, a rank without an example takes one that does not count.
            let inputs = self.examples.batch(
                if own.is_empty() {
                    &batches[turn][..1]
                } else {
                    own
                },
                inputs,
                &self.host,
            )?;
            Ok::<_, Error>(Batch {
                inputs,
                weight: share_of(own),
            })
        };
        let mut reports = self
            .trainer
            .step(objective, batches.len(), batch, Some(&groups))?;
        let loss = reports
            .iter()
            .zip(&batches)
            .map(|(report, batch)| share_of(batch) * report.loss())
            .sum();
        let last = reports.pop().expect("an update has a batch");
        self.updates += 1;
        Ok(Stepped {
            loss,
            rate: groups[0].rate,
            targets,
            norm: last.norm,
            samples: last.samples,
        })
    }

    /// In `float32`, and without dropout.
    pub fn score(&mut self, examples: &Examples) -> Result<Score, Error> {
        let places: Vec<usize> = (0..examples.count()).collect();
        let Goal { objective, inputs } = &mut self.validating;
        let replicas = self.mesh.size(Axis::Data);
        let mut sums = [0.0; 2];
        for batch in places
            .chunks(self.settings.batch_size / replicas)
            .skip(self.mesh.place(Axis::Data))
            .step_by(replicas)
        {
            let report = self
                .trainer
                .evaluate(objective, examples.batch(batch, inputs, &self.host)?)?;
            sums[0] += report.loss() * examples.targets(batch) as f64;
            sums[1] += report.outputs.get(1).map_or(0.0, |hits| hits.floats()[0]);
        }
        if let Some(rank) = &self.host.rank {
            let speaks = self.mesh.place(Axis::Tensor) == 0
                && self.mesh.place(Axis::Pipeline) + 1 == self.mesh.size(Axis::Pipeline);
            let all = rank.exchange(
                "score",
                sums.map(|sum| if speaks { sum } else { 0.0 }.to_le_bytes())
                    .as_flattened(),
            )?;
            sums = [0, 1].map(|place| {
                all.iter()
                    .map(|theirs| f64::from_le_bytes(theirs.as_chunks().0[place]))
                    .sum()
            });
        }
        let [loss, accuracy] = sums.map(|sum| sum / examples.targets(&places) as f64);
        Ok(Score {
            loss,
            accuracy: self.counts_hits.then_some(accuracy),
        })
    }

    /// Writes the checkpoint, unless a weight is not finite.
    pub fn save(&mut self) -> Result<(), Error> {
        self.trainer.fetch()?;
        self.folder.save(
            (
                &self.trainer,
                &self.learning.objective,
                self.host.rank.as_deref(),
            ),
            &self.weights,
            self.updates,
        )
    }

    /// The name of each weight that this rank has a share of, and the elements of that.
    pub fn weights(
        &mut self,
    ) -> Result<impl Iterator<Item = (&Name, impl Iterator<Item = f32> + Clone)>, Error> {
        self.trainer.fetch()?;
        Ok(self.weights.iter().filter_map(|weight| {
            let bytes = self.trainer.variable(&weight.name)?;
            Some((
                &weight.name,
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&own| f32::from_le_bytes(own)),
            ))
        }))
    }

    /// The bytes of this rank's weights, and of its optimizer's moments.
    pub fn memory(&self) -> [usize; 2] {
        let mut bytes = [0; 2];
        for (name, memory) in self
            .trainer
            .variables()
            .filter(|(name, _)| self.learning.objective.holding(name).is_some())
        {
            bytes[usize::from(
                self.weights
                    .binary_search_by_key(&name, |weight| &weight.name)
                    .is_err(),
            )] += memory.len();
        }
        bytes
    }
}
