//! Texts and image files as `BYTES` inputs, for models that bring their own preprocessing.

use bytes::Bytes;
use schwann::{Input, PredictionKind, Task, Tensor};

use super::Data;
use crate::ApiError;
use crate::batching::{BatchedModel, MAX_INPUTS};

/// The labels that are given for an input.
const TOP_K: usize = 5;

/// The outputs for the `given` inputs, by name.
pub async fn infer(
    batched: &BatchedModel,
    mut given: Vec<(String, Data)>,
) -> Result<Vec<(&'static str, Data)>, ApiError> {
    let model = &batched.model;
    let (kind, output) = match [Task::Rerank, Task::Classify, Task::Embed]
        .into_iter()
        .find(|&task| model.can(task))
    {
        Some(Task::Rerank) if given.iter().any(|(name, _)| name == "query") => {
            (PredictionKind::Relevance, "score")
        }
        Some(Task::Rerank | Task::Classify) => (PredictionKind::Labels { top_k: TOP_K }, "score"),
        Some(_) => (PredictionKind::Embedding, "embedding"),
        None => {
            return Err(ApiError::invalid(
                "this model has no tokenizer or preprocessor, so it takes no BYTES",
            ));
        }
    };
    let predictions = if model.reads_images() {
        let files = take(&mut given, "image")?;
        expect_no_others(&given)?;
        batched.predict_images(kind, files).await?
    } else {
        let truncates = take_truncate(&mut given)?;
        let inputs = take_texts(&mut given, kind)?;
        expect_no_others(&given)?;
        batched
            .predict_texts(
                kind,
                inputs
                    .into_iter()
                    .map(move |input| input.truncate(truncates)),
            )
            .await?
    };

    let rows = predictions.rows;
    let shape = vec![rows.len(), rows[0].values.len()];
    let values = Tensor::new(
        &shape,
        rows.iter().flat_map(|row| &row.values).copied().collect(),
    )?;
    let truncated = Tensor::new(
        &[rows.len()],
        rows.iter().map(|row| row.is_truncated).collect(),
    )?;
    let mut outputs = Vec::new();
    if let PredictionKind::Labels { .. } = kind {
        let values = rows
            .into_iter()
            .flat_map(|row| row.labels)
            .map(Bytes::from)
            .collect();
        outputs.push(("label", Data::Strings { shape, values }));
    }
    outputs.push((output, Data::Tensor(values)));
    if !model.reads_images() {
        outputs.push(("truncated", Data::Tensor(truncated)));
    }
    Ok(outputs)
}

fn take_texts(
    given: &mut Vec<(String, Data)>,
    kind: PredictionKind,
) -> Result<Vec<Input>, ApiError> {
    let documents = texts(take(given, "text")?)?;
    if kind != PredictionKind::Relevance {
        return Ok(documents.into_iter().map(Input::from).collect());
    }
    let queries = texts(take(given, "query")?)?;
    if queries.len() != documents.len() {
        return Err(ApiError::invalid(
            "inputs `query` and `text` must have as many values as there are pairs",
        ));
    }
    Ok(queries
        .into_iter()
        .zip(documents)
        .map(|(query, document)| Input::pair(query, document))
        .collect())
}

fn expect_no_others(given: &[(String, Data)]) -> Result<(), ApiError> {
    match given.first() {
        Some((name, _)) => Err(ApiError::invalid(format!(
            "input `{name}` has no use beside these BYTES; leave it out"
        ))),
        None => Ok(()),
    }
}

/// Takes the input `truncate`, which says whether texts may be cut to the model's length limit.
fn take_truncate(given: &mut Vec<(String, Data)>) -> Result<bool, ApiError> {
    let Some(index) = given.iter().position(|(name, _)| name == "truncate") else {
        return Ok(true);
    };
    let (_, data) = given.remove(index);
    let values = data
        .tensor()
        .and_then(|tensor| tensor.to_vec::<bool>().ok());
    match values.as_deref() {
        Some(&[truncates]) => Ok(truncates),
        _ => Err(ApiError::invalid(
            "input `truncate` must have one value of BOOL",
        )),
    }
}

fn take(given: &mut Vec<(String, Data)>, name: &str) -> Result<Vec<Bytes>, ApiError> {
    let index = given.iter().position(|(own, _)| own == name);
    match index.map(|index| given.remove(index).1) {
        Some(Data::Strings { values, .. }) if (1..=MAX_INPUTS).contains(&values.len()) => {
            Ok(values)
        }
        _ => Err(ApiError::invalid(format!(
            "give the model an input `{name}` with 1 to {MAX_INPUTS} values of BYTES"
        ))),
    }
}

fn texts(values: Vec<Bytes>) -> Result<Vec<String>, ApiError> {
    let texts = values
        .into_iter()
        .map(|value| String::from_utf8(value.into()));
    texts
        .collect::<Result<_, _>>()
        .map_err(|error| ApiError::invalid(format!("a text is not UTF-8: {error}")))
}
