use caddis_sdk::log::Level;
use caddis_sdk::{Failure, HandlerResult, Header, Message, Output, Result, testing};

#[caddis_sdk::handler]
fn double(message: Message) -> Result<Output> {
    let number: u32 = message.json()?;
    caddis_sdk::debug!("doubling {number}");
    caddis_sdk::info!("done");
    Ok(Output::json("doubled", &(number * 2))?.header("Unit", "kg").dedupe_id("one"))
}

#[test]
fn a_handler_stays_a_plain_function() {
    let output = double(Message::new("numbers", "\u{feff}21")).unwrap();
    assert_eq!(output.payload, b"42");
    assert_eq!(output.headers, [Header::new("Unit", "kg")]);
    assert_eq!(output.dedupe_id.as_deref(), Some("one"));
    assert_eq!(
        testing::log::lines(),
        [(Level::Debug, "doubling 21".into()), (Level::Info, "done".into())]
    );
}

#[test]
fn a_payload_that_does_not_parse_is_rejected() {
    let not_text = Failure::from(Message::new("names", [0xff]).text().unwrap_err());
    let not_json = double(Message::new("numbers", "{")).unwrap_err();
    assert!(not_text.is_reject() && not_json.is_reject());
    assert_eq!(not_text.problem().code, "invalid-text");
    assert_eq!(not_json.problem().code, "invalid-json");
}

#[test]
fn every_return_type_becomes_a_list() {
    let output = || Output::new("a", "b");
    assert_eq!(Ok(()).into_outputs(), Ok(vec![]));
    assert_eq!(Ok(None).into_outputs(), Ok(vec![]));
    assert_eq!(Ok(Some(output())).into_outputs(), Ok(vec![output()]));
    assert_eq!(Ok(output()).into_outputs(), Ok(vec![output()]));
    assert_eq!(Ok(vec![output(), output()]).into_outputs(), Ok(vec![output(), output()]));
}
