use caddis_sdk::{Failure, Message, Output, Result, config};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Person {
    #[serde(default)]
    name: String,
}

#[derive(Serialize)]
struct Greeting {
    greeting: String,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Output> {
    // A payload that is not such JSON becomes a dead letter. Most other errors mean "retry".
    let Person { name } = message.json()?;
    if name.is_empty() {
        return Err(Failure::reject("there is nobody to greet").code("no-name"));
    }
    let word = config::get("greeting").unwrap_or("Hello".into());
    Ok(Output::json("greetings.new", &Greeting { greeting: format!("{word}, {name}") })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greets_by_name() {
        let output = handle(Message::new("names.new", r#"{"name": "Ada"}"#)).unwrap();
        assert_eq!(output.payload, br#"{"greeting":"Hello, Ada"}"#);
    }

    #[test]
    fn rejects_an_empty_name() {
        let failure = handle(Message::new("names.new", r#"{"name": ""}"#)).unwrap_err();
        assert_eq!(failure.problem().code, "no-name");
    }
}
