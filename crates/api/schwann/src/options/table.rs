//! The macro that declares each option once.

/// Takes the builder methods of a type, each with an `#[option(..)]` attribute, and defines them
/// along with `specs`, which describes them, and `set`, which calls them by name.
///
/// The attribute is `(name: Type, Group, "VALUE NAME"[, repeat][, default = "words"])`, with the
/// variants of `OptionType` and `OptionGroup`. The first paragraph of the doc comment is the help
/// of every front end, so it holds no links and no Rust.
macro_rules! option_table {
    (
        impl $owner:ident;
        $(
            $(#[doc = $doc:literal])*
            #[option(
                $name:ident: $type:ident $(($parameter:expr))?, $group:ident, $value_name:literal
                $(, repeat = $is_repeatable:literal)? $(, default = $default:literal)?
            )]
            pub fn $method:ident(mut $this:ident $(, $argument:ident: $argument_type:ty)+ $(,)?)
                -> Self $body:block
        )*
    ) => {
        impl $owner {
            $(
                $(#[doc = $doc])*
                $(
                    #[doc = ""]
                    #[doc = concat!(" Default: ", $default, ".")]
                )?
                #[must_use]
                pub fn $method(mut $this $(, $argument: $argument_type)+) -> Self $body
            )*

            /// Describes every option that [`set`](Self::set) takes.
            pub fn specs() -> impl Iterator<Item = &'static $crate::OptionSpec> {
                use std::sync::LazyLock;
                static SPECS: LazyLock<Vec<$crate::OptionSpec>> = LazyLock::new(|| {
                    vec![$($crate::OptionSpec {
                        name: stringify!($name),
                        group: $crate::OptionGroup::$group,
                        value_type: $crate::OptionType::$type $(($parameter))?,
                        value_name: $value_name,
                        is_repeatable: option_table!(@or $($is_repeatable,)? false),
                        help: $crate::options::first_paragraph(&[$($doc),*]),
                        default: option_table!(@or $(Some($default),)? None),
                    }),*]
                });
                SPECS.iter()
            }

            /// Sets an option by its name in Python and C. It fails if there is no such option, or
            /// if the value is not of the option's type.
            pub fn set(
                self,
                name: &str,
                value: impl Into<$crate::OptionValue>,
            ) -> Result<Self, $crate::Error> {
                let Some(spec) = Self::specs().find(|spec| spec.name == name) else {
                    return Err($crate::Error::from($crate::error::Cause::UnknownOption {
                        name: name.into(),
                        known: Self::specs().map(|spec| spec.name).collect(),
                    }));
                };
                match (name, spec.convert(value.into())?) {
                    $(
                        (stringify!($name), option_table!(@pattern $type $($argument)+)) => {
                            Ok(self.$method($(option_table!(@cast $type $argument)),+))
                        }
                    )*
                    (_, value) => Err(spec.refuse(&value)),
                }
            }
        }
    };
    (@or $first:expr $(, $fallback:expr)?) => { $first };
    (@pattern Choice $text:ident) => { $crate::OptionValue::Text($text) };
    (@pattern Json $text:ident) => { $crate::OptionValue::Text($text) };
    (@pattern $type:ident $($field:ident)+) => { $crate::OptionValue::$type($($field),+) };
    (@cast Integer $value:ident) => { $value as _ };
    (@cast Number $value:ident) => { $value as _ };
    (@cast $type:ident $value:ident) => { $value };
}

pub(crate) use option_table;

/// Joins the lines of a doc comment, up to the first blank one.
pub(crate) fn first_paragraph(lines: &[&str]) -> String {
    let lines = lines.iter().map(|line| line.trim());
    let paragraph: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    paragraph.join(" ")
}
