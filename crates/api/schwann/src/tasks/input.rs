//! A text, a pair of texts or an image.

use std::fmt;
use std::sync::Arc;

use schwann_data::{RgbImage, TokenizedText};

use super::TaskError;
use crate::Error;

/// What a model embeds, classifies or scores. A string converts to a text. Cloning shares the
/// contents.
#[derive(Clone)]
pub struct Input {
    pub(crate) contents: Arc<Contents>,
    pub(super) may_truncate: bool,
}

#[derive(Hash)]
pub(crate) enum Contents {
    Text(String, Option<String>),
    File(Vec<u8>),
    Pixels(RgbImage),
    Prepared {
        /// The id of the preprocessor that made it.
        by: u64,
        features: Features,
    },
}

/// An input as the model's graph takes it, but for padding and the element type.
#[derive(Hash)]
pub(crate) enum Features {
    Tokens {
        tokens: TokenizedText,
        is_pair: bool,
    },
    Pixels(RgbImage),
}

impl Input {
    /// Two texts that are read together, such as a query and a document.
    pub fn pair(first: impl Into<String>, second: impl Into<String>) -> Self {
        Contents::Text(first.into(), Some(second.into())).into_input()
    }

    /// The contents of a JPEG, PNG, WebP, GIF or BMP file. They are decoded when they are used,
    /// which needs the Cargo feature `images`.
    pub fn image(file_contents: impl Into<Vec<u8>>) -> Self {
        Contents::File(file_contents.into()).into_input()
    }

    /// An image as rows of pixels from the top, with a byte each for red, green and blue.
    pub fn pixels(width: usize, height: usize, rgb: Vec<u8>) -> Result<Self, Error> {
        let image = RgbImage::new(width, height, rgb).map_err(TaskError::from)?;
        Ok(Contents::Pixels(image).into_input())
    }

    /// Whether a text that is over the model's length limit is cut to it, as it is by default. If
    /// not, it is an error.
    #[must_use]
    pub fn truncate(self, is_on: bool) -> Self {
        Self {
            may_truncate: is_on,
            ..self
        }
    }

    /// Its text, or the second text of a pair. None for an image, and once it is prepared.
    pub fn text(&self) -> Option<&str> {
        match &*self.contents {
            Contents::Text(first, second) => Some(second.as_ref().unwrap_or(first)),
            _ => None,
        }
    }

    /// Whether [`Model::prepare`](crate::Model::prepare) has cut it to the model's length limit.
    pub fn is_truncated(&self) -> bool {
        matches!(self.features(), Some(Features::Tokens { tokens, .. }) if tokens.is_truncated)
    }

    /// The tokens that the model reads of it, once [`Model::prepare`](crate::Model::prepare) has
    /// counted them. Until then, and for an image, 0.
    pub fn tokens(&self) -> usize {
        match self.features() {
            Some(Features::Tokens { tokens, .. }) => tokens.ids.len(),
            _ => 0,
        }
    }

    pub(super) fn features(&self) -> Option<&Features> {
        match &*self.contents {
            Contents::Prepared { features, .. } => Some(features),
            _ => None,
        }
    }

    pub(super) fn is_pair(&self) -> bool {
        matches!(*self.contents, Contents::Text(_, Some(_)))
            || matches!(
                self.features(),
                Some(Features::Tokens { is_pair: true, .. })
            )
    }

    /// Its size before preprocessing, as a measure of that work.
    pub(super) fn raw_bytes(&self) -> usize {
        match &*self.contents {
            Contents::Text(first, second) => first.len() + second.as_ref().map_or(0, String::len),
            Contents::File(file) => file.len(),
            Contents::Pixels(image) => image.bytes().len(),
            Contents::Prepared { .. } => 0,
        }
    }
}

impl Contents {
    pub(crate) fn into_input(self) -> Input {
        Input {
            contents: Arc::new(self),
            may_truncate: true,
        }
    }
}

impl From<String> for Input {
    fn from(text: String) -> Self {
        Contents::Text(text, None).into_input()
    }
}

impl From<&str> for Input {
    fn from(text: &str) -> Self {
        String::from(text).into()
    }
}

/// So that a borrowed collection of anything that converts will do.
impl<T: Clone + Into<Input>> From<&T> for Input {
    fn from(input: &T) -> Self {
        input.clone().into()
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.contents {
            Contents::Text(text, None) => write!(f, "Input({text:?})"),
            Contents::Text(first, Some(second)) => write!(f, "Input({first:?}, {second:?})"),
            Contents::File(_) | Contents::Pixels(_) => {
                write!(f, "Input(an image of {} bytes)", self.raw_bytes())
            }
            Contents::Prepared { .. } => write!(f, "Input(prepared)"),
        }
    }
}
