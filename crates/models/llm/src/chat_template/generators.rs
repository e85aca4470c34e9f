//! The filters that give a generator in Jinja2, and a list in minijinja. A generator is true even
//! if it is empty, and gives each item once.

use std::collections::VecDeque;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};
use parking_lot::Mutex;

pub fn add_to(environment: &mut Environment) {
    // No template can spell these names.
    environment.add_filter("list of select", filters::select);
    environment.add_filter("list of selectattr", filters::selectattr);
    environment.add_filter("list of reject", filters::reject);
    environment.add_filter("list of rejectattr", filters::rejectattr);
    environment.add_filter("list of map", filters::map);
    environment.add_filter("list of unique", filters::unique);
    for name in [
        "select",
        "selectattr",
        "reject",
        "rejectattr",
        "map",
        "unique",
    ] {
        let eager = format!("list of {name}");
        environment.add_filter(name, move |state: &mut State, args: Rest<ValueOrKwargs>| {
            let items = state
                .apply_filter(&eager, &args.into_values())?
                .try_iter()?
                .collect();
            Ok::<_, Error>(Value::from_object(Generator(Mutex::new(items))))
        });
    }
}

/// The items that have not been taken yet.
#[derive(Debug)]
struct Generator(Mutex<VecDeque<Value>>);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let generator = self.clone();
        let remaining = self.0.lock().len();
        // The range tells the length, which `loop.last` needs.
        Enumerator::Iter(Box::new(
            (0..remaining).map(move |_| generator.0.lock().pop_front().unwrap_or_default()),
        ))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}
