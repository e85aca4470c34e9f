//! Builds flags from the library's tables of options, so that none is declared a second time here.

use std::ffi::OsString;
use std::marker::PhantomData;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use schwann::{Decoding, OptionSpec, OptionType, OptionValue, Options};

/// Chooses the options that a group of flags offers.
pub trait Selection {
    /// The section of the help that lists them.
    const HEADING: Option<&str> = None;

    fn includes(spec: &OptionSpec) -> bool;
}

/// The flags of the options that `S` chooses. Flatten it into a command's arguments.
pub struct Flags<S> {
    given: Vec<(&'static OptionSpec, OptionValue)>,
    selection: PhantomData<S>,
}

impl<S: Selection> Flags<S> {
    fn specs() -> impl Iterator<Item = &'static OptionSpec> {
        let all = Options::specs().chain(Decoding::specs());
        all.filter(|spec| S::includes(spec))
    }

    /// Each value that was given, with its option.
    pub fn given(&self) -> &[(&'static OptionSpec, OptionValue)] {
        &self.given
    }

    /// The values that were given for the option `name`.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &OptionValue> {
        let own = self.given.iter().filter(move |(spec, _)| spec.name == name);
        own.map(|(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).next().is_some()
    }

    pub fn add_to(&self, mut options: Options) -> Result<Options, schwann::Error> {
        for (spec, value) in &self.given {
            options = options.set(spec.name, value.clone())?;
        }
        Ok(options)
    }
}

/// An option that is on by default gets a flag that turns it off, such as `--no-cache`.
fn id(spec: &OptionSpec) -> String {
    match spec.value_type {
        OptionType::Bool(Some(true)) => format!("no_{}", spec.name),
        _ => spec.name.into(),
    }
}

fn help(spec: &OptionSpec) -> String {
    let mut help = spec.help.trim_end_matches('.').to_string();
    if spec.value_type == OptionType::Bool(Some(true)) {
        help[..1].make_ascii_lowercase();
        help.insert_str(0, "Do not ");
    }
    if spec.is_repeatable {
        help += "; may be repeated";
    }
    if let Some(default) = spec.default {
        help += &format!(" [default: {default}]");
    }
    help
}

fn argument(spec: &'static OptionSpec) -> Arg {
    let argument = Arg::new(id(spec))
        .long(id(spec).replace('_', "-"))
        .help(help(spec))
        .value_parser(move |text: &str| spec.value_type.parse(text));
    if let OptionType::Bool(Some(default)) = spec.value_type {
        let opposite = if default { "false" } else { "true" };
        return argument.num_args(0).default_missing_value(opposite);
    }
    let action = if spec.is_repeatable {
        ArgAction::Append
    } else {
        ArgAction::Set
    };
    let argument = argument.value_name(spec.value_name).action(action);
    let path = OsStringValueParser::new().map(|path: OsString| OptionValue::Path(path.into()));
    match &spec.value_type {
        OptionType::Bool(_) => argument
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        OptionType::Number => argument.allow_negative_numbers(true),
        OptionType::Text => argument.allow_hyphen_values(true),
        OptionType::Choice(names) => {
            argument.value_parser(PossibleValuesParser::new(names).map(OptionValue::Text))
        }
        // The path goes through as it is, since it need not be UTF-8.
        OptionType::Path | OptionType::Samples => argument.value_parser(path),
        // JSON is too long to type, so the flag names a file that holds it.
        OptionType::Json => argument.value_name("FILE").value_parser(path),
        _ => argument,
    }
}

impl<S: Selection> Args for Flags<S> {
    fn augment_args(command: Command) -> Command {
        command.args(Self::specs().map(|spec| argument(spec).help_heading(S::HEADING)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<S: Selection> FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for spec in Self::specs() {
            // clap gives a flag that is absent the value `false`.
            if matches.value_source(&id(spec)) == Some(ValueSource::DefaultValue) {
                continue;
            }
            let values = matches.get_many::<OptionValue>(&id(spec));
            given.extend(
                values
                    .into_iter()
                    .flatten()
                    .map(|value| (spec, value.clone())),
            );
        }
        Ok(Self {
            given,
            selection: PhantomData,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
