//! The filters and tests of Ansible that neither MiniJinja nor minijinja-contrib has.
//!
//! None reads a clock, a random source or the bastion, since a template must give the same text in every round. No error
//! quotes a filter's input, which may be made from a secret.

mod collections;
mod formats;
mod patterns;
mod text;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

pub fn add_to(environment: &mut Environment<'_>) {
    collections::add_to(environment);
    formats::add_to(environment);
    patterns::add_to(environment);
    text::add_to(environment);
    environment.add_global("ansible_managed", "Managed by Orbiter");
    environment.add_filter("bool", to_bool);
    environment.add_filter("mandatory", mandatory);
    environment.add_filter("ternary", ternary);
}

fn invalid(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.into())
}

/// MiniJinja passes undefined values to filters, where a misspelt variable would become `null`.
fn defined(value: &Value) -> Result<&Value, Error> {
    match value.kind() {
        ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
        ValueKind::Seq | ValueKind::Map => {
            for item in value.try_iter()? {
                let item = if value.kind() == ValueKind::Map { value.get_item(&item)? } else { item };
                defined(&item)?;
            }
        }
        _ => {}
    }
    Ok(value)
}

/// Refuses text such as `disabled`, which is true in MiniJinja and false in Ansible.
fn to_bool(value: &Value) -> Result<bool, Error> {
    let Some(text) = defined(value)?.as_str() else { return Ok(value.is_true()) };
    match text.trim().to_lowercase().as_str() {
        "yes" | "y" | "on" | "true" | "t" | "1" => Ok(true),
        "no" | "n" | "off" | "false" | "f" | "0" | "" => Ok(false),
        _ => Err(invalid("bool takes text such as yes or no, and `is ne(\"\")` tests for any text")),
    }
}

fn mandatory(value: Value, message: Option<String>) -> Result<Value, Error> {
    match message {
        Some(message) if value.is_undefined() => Err(invalid(message)),
        _ => defined(&value).cloned(),
    }
}

fn ternary(value: Value, if_true: Value, if_false: Value, if_none: Option<Value>) -> Result<Value, Error> {
    let chosen = if defined(&value)?.is_true() { if_true } else { if_false };
    Ok(if_none.filter(|_| value.is_none()).unwrap_or(chosen))
}
