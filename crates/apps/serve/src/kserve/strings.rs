//! Texts and image files as `BYTES` inputs, for models that bring their own preprocessing.

use bytes::Bytes;
use schwann::{Input, Task, Tensor};

use super::Data;
use crate::Failure;
use crate::batching::{Batched, MAX_INPUTS, Purpose};

pub async fn answer(
    batched: &Batched,
    mut given: Vec<(String, Data)>,
) -> Result<impl Iterator<Item = (&'static str, Data)>, Failure> {
    let model = &batched.model;
    let (purpose, output) = match [Task::Rerank, Task::Classify, Task::Embed]
        .into_iter()
        .find(|&task| model.can(task))
    {
        Some(Task::Rerank) if given.iter().any(|(name, _)| name == "query") => {
            (Purpose::Score, "score")
        }
        Some(Task::Rerank | Task::Classify) => (Purpose::Classify, "score"),
        Some(_) => (Purpose::Embed, "embedding"),
        None => {
            return Err(Failure::invalid(
                "this model has no tokenizer or preprocessor, so it takes no BYTES",
            ));
        }
    };
    let answers = if model.reads_images() {
        let files = take(&mut given, "image")?;
        expect_no_others(&given)?;
        batched.answer_images(purpose, files).await?
    } else {
        let truncates = take_truncate(&mut given)?;
        let inputs = take_texts(&mut given, purpose)?;
        expect_no_others(&given)?;
        batched
            .answer(
                purpose,
                inputs
                    .into_iter()
                    .map(move |input| input.truncate(truncates)),
            )
            .await?
    };

    let rows = answers.rows;
    let shape = vec![rows.len(), rows[0].values.len()];
    let values = Tensor::new(
        &shape,
        rows.iter().flat_map(|row| &row.values).copied().collect(),
    )?;
    let marks = Tensor::new(
        &[rows.len()],
        rows.iter().map(|row| row.is_truncated).collect(),
    )?;
    let marks = (!model.reads_images()).then_some(("truncated", Data::Tensor(marks)));
    let labels = rows
        .into_iter()
        .flat_map(|row| row.labels)
        .map(Bytes::from)
        .collect();
    let labels = (purpose == Purpose::Classify).then_some((
        "label",
        Data::Strings {
            shape,
            values: labels,
        },
    ));
    Ok(labels
        .into_iter()
        .chain([(output, Data::Tensor(values))])
        .chain(marks))
}

fn take_texts(given: &mut Vec<(String, Data)>, purpose: Purpose) -> Result<Vec<Input>, Failure> {
    let documents = texts(take(given, "text")?)?;
    if purpose != Purpose::Score {
        return Ok(documents.into_iter().map(Input::from).collect());
    }
    let queries = texts(take(given, "query")?)?;
    if queries.len() != documents.len() {
        return Err(Failure::invalid(
            "inputs `query` and `text` must have as many values as there are pairs",
        ));
    }
    Ok(queries
        .into_iter()
        .zip(documents)
        .map(|(query, document)| Input::pair(query, document))
        .collect())
}

fn expect_no_others(given: &[(String, Data)]) -> Result<(), Failure> {
    match given.first() {
        Some((name, _)) => Err(Failure::invalid(format!(
            "input `{name}` has no use beside these BYTES; leave it out"
        ))),
        None => Ok(()),
    }
}

/// Whether texts may be cut to the model's length limit.
fn take_truncate(given: &mut Vec<(String, Data)>) -> Result<bool, Failure> {
    let Some(place) = given.iter().position(|(name, _)| name == "truncate") else {
        return Ok(true);
    };
    match given
        .remove(place)
        .1
        .tensor()
        .and_then(|tensor| tensor.to_vec::<bool>().ok())
        .as_deref()
    {
        Some(&[truncates]) => Ok(truncates),
        _ => Err(Failure::invalid(
            "input `truncate` must have one value of BOOL",
        )),
    }
}

fn take(given: &mut Vec<(String, Data)>, name: &str) -> Result<Vec<Bytes>, Failure> {
    match given
        .iter()
        .position(|(own, _)| own == name)
        .map(|place| given.remove(place).1)
    {
        Some(Data::Strings { values, .. }) if (1..=MAX_INPUTS).contains(&values.len()) => {
            Ok(values)
        }
        _ => Err(Failure::invalid(format!(
            "give the model an input `{name}` with 1 to {MAX_INPUTS} values of BYTES"
        ))),
    }
}

fn texts(values: Vec<Bytes>) -> Result<Vec<String>, Failure> {
    let texts = values
        .into_iter()
        .map(|value| String::from_utf8(value.into()));
    texts
        .collect::<Result<_, _>>()
        .map_err(|error| Failure::invalid(format!("a text is not UTF-8: {error}")))
}
