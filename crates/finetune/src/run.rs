//! One run, update by update.

use schwann_compiler::Format;
use schwann_ir::{Name, Tensor, Variable};
use schwann_models::training::{Subject, Trainee};
use schwann_runtime::{Host, lend_zeros};
use schwann_train::{Objective, Recipe, Trainer};
use serde_json::json;

use crate::{Error, Examples, Folder, Settings, ensure, loss};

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

/// A run that is under way.
pub struct Run {
    /// The updates so far.
    pub updates: usize,
    settings: Settings,
    examples: Examples,
    /// The places of the examples in this epoch.
    order: Vec<usize>,
    folder: Folder,
    host: Host,
    trainer: Trainer,
    weights: Vec<Variable>,
    /// For training and for validation, each with the names of its inputs.
    objectives: [(Objective, Vec<Name>); 2],
}

impl Run {
    /// Goes on from what `folder` holds, if anything. If it `recomputes`, most activations are not kept.
    pub fn new(
        trainee: &Trainee,
        examples: Examples,
        settings: Settings,
        recomputes: bool,
        folder: Folder,
        host: Host,
    ) -> Result<Self, Error> {
        ensure!(examples.count() > 0, "there is nothing to train on");
        let (learning, validating) = (trainee.graph(true)?, trainee.graph(false)?);
        let weights = learning.variables();
        for prefix in &settings.freeze {
            let (matches, example) =
                (weights.iter().any(|weight| weight.name.starts_with(prefix)), &weights[weights.len() / 2].name);
            ensure!(matches, "the name of no weight begins with `{prefix}`; they are like `{example}`");
        }
        let is_trained = |weight: &&Variable| {
            weight.update.is_none() && !settings.freeze.iter().any(|prefix| weight.name.starts_with(prefix))
        };
        let groups =
            weights.iter().filter(is_trained).map(|weight| (weight.name.clone(), usize::from(weight.ty.rank() < 2)));
        let format = Format::from_name(settings.auto_cast_type).unwrap_or_default();
        let recipe = Recipe { groups: groups.collect(), format, clip: settings.clip, recomputes, samples: true };
        ensure!(!recipe.groups.is_empty(), "all weights are frozen");
        let objective = |model, counts_hits, recipe| -> Result<_, schwann_train::Error> {
            let module = loss::objective(model, counts_hits)?;
            let inputs = module.graph.inputs().iter().map(|port| port.name.clone()).collect();
            Ok((Objective::new(module, recipe, host.clone())?, inputs))
        };
        let objectives = [
            objective(&learning, false, recipe)?,
            objective(&validating, trainee.subject != Subject::Language, Recipe::default())?,
        ];

        let (mut description, files) = (json!(settings), trainee.files()?);
        description["data"] = examples.digest().into();
        let mut digest = blake3::Hasher::new();
        for (name, contents) in &files {
            digest.update(name.as_bytes()).update(contents);
        }
        description["model"] = digest.finalize().to_hex()[..32].into();
        let mut trainer = Trainer::new(settings.seed, &host);
        let restored = folder.restore(&mut trainer)?;
        for weight in weights.iter().filter(|_| restored.is_none()) {
            let bytes = weight.ty.count().as_size().expect("a weight has a fixed size") * size_of::<f32>();
            let mut memory = lend_zeros(bytes).map_err(schwann_train::Error::Run)?;
            trainee.initialize(weight, settings.seed, (*memory).as_mut())?;
            trainer.variables.insert(weight.name.clone(), memory);
        }
        folder.begin(&description, &files)?;
        if let Some(missing) = weights.iter().find(|weight| !trainer.variables.contains_key(&weight.name)) {
            return Err(schwann_train::Error::Misfit(missing.name.clone()).into());
        }
        Ok(Self {
            updates: restored.unwrap_or(0),
            settings,
            examples,
            order: Vec::new(),
            folder,
            host,
            trainer,
            weights,
            objectives,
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
        self.settings.batch_size.saturating_mul(self.settings.accumulate)
    }

    /// Makes the next update.
    pub fn step(&mut self) -> Result<Stepped, Error> {
        let (epoch, within) = (self.updates / self.per_epoch(), self.updates % self.per_epoch());
        if within == 0 || self.order.is_empty() {
            self.order = self.examples.shuffled(self.settings.seed, epoch as i64);
        }
        let places = self.order.chunks(self.per_update()).nth(within).expect("the epoch has this update");
        let (groups, targets) = (self.settings.groups(self.updates + 1, self.total()), self.examples.targets(places));
        let mut stepped = Stepped { loss: 0.0, rate: groups[0].rate, targets, norm: None, samples: Vec::new() };
        let (mut batches, (objective, inputs)) = (places.chunks(self.settings.batch_size), &mut self.objectives[0]);
        while let Some(batch) = batches.next() {
            let (share, groups) =
                (self.examples.targets(batch) as f64 / targets as f64, (batches.len() == 0).then_some(&groups[..]));
            let report =
                self.trainer.step(objective, &self.examples.batch(batch, inputs, &self.host)?, share, groups)?;
            stepped = Stepped {
                loss: stepped.loss + share * report.loss(),
                norm: report.norm,
                samples: report.samples,
                ..stepped
            };
        }
        self.updates += 1;
        Ok(stepped)
    }

    /// In `float32`, and without dropout.
    pub fn score(&mut self, examples: &Examples) -> Result<Score, Error> {
        let (places, (objective, inputs)): (Vec<usize>, _) = ((0..examples.count()).collect(), &mut self.objectives[1]);
        let (mut loss, mut hits, targets) = (0.0, None, examples.targets(&places) as f64);
        for batch in places.chunks(self.settings.batch_size) {
            let report = self.trainer.evaluate(objective, &examples.batch(batch, inputs, &self.host)?)?;
            loss += report.loss() * examples.targets(batch) as f64 / targets;
            hits = report.outputs.get(1).map(|own| own.floats()[0] + hits.unwrap_or(0.0));
        }
        Ok(Score { loss, accuracy: hits.map(|hits| hits / targets) })
    }

    /// Writes the checkpoint, unless a weight is not finite.
    pub fn save(&self) -> Result<(), Error> {
        self.folder.save(&self.trainer, &self.weights, self.updates)
    }

    /// The name and the elements of each weight.
    pub fn weights(&self) -> impl Iterator<Item = (&Name, impl Iterator<Item = f32> + Clone)> {
        self.weights.iter().map(|weight| {
            let bytes = (*self.trainer.variables[&weight.name]).as_ref();
            (&weight.name, bytes.as_chunks().0.iter().map(|&own| f32::from_le_bytes(own)))
        })
    }
}
