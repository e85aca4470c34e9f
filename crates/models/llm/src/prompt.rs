//! What a model is asked to continue.

use serde::Serialize;

/// Text, token ids or a conversation. Each converts into it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// A text. The tokenizer adds its usual special tokens.
    Text(String),
    /// Token ids, which are used as they are.
    Tokens(Vec<u32>),
    /// A conversation. The model's chat template lays it out, up to the start of the assistant's
    /// next turn. Special tokens that a message spells out are tokenized as plain text.
    Chat(Vec<Message>),
    /// A conversation as the text of a JSON object with the chat template's variables: `messages`,
    /// which may have any fields, and `tools` or others that the template knows. It is an error if
    /// the template drops tools or their calls.
    ChatJson(String),
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// The role is `system`, `user`, `assistant`, `tool`, or one that the chat template names.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
        }
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&[u32]> for Prompt {
    fn from(tokens: &[u32]) -> Self {
        Self::Tokens(tokens.into())
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

impl From<&[Message]> for Prompt {
    fn from(messages: &[Message]) -> Self {
        Self::Chat(messages.into())
    }
}

impl From<Vec<Message>> for Prompt {
    fn from(messages: Vec<Message>) -> Self {
        Self::Chat(messages)
    }
}
