use caddis_sdk::http::Response;
use caddis_sdk::{Header, Message, Output, testing};
use serde_json::json;

use crate::handle;
use crate::stock::{self, MAX_HELD, MAX_SOLD, STOCK, Stock};

fn open_shop() {
    testing::reset();
    testing::config::set("payments_url", "https://pay.example.com/charges");
    testing::config::set("api_key", "test-key");
    STOCK.put("MUG", r#"{"available":10}"#).unwrap();
    STOCK.put("TEA", r#"{"available":10}"#).unwrap();
}

fn order(items: &[(&str, u32)]) -> Message {
    let items: Vec<_> = items
        .iter()
        .map(|(sku, quantity)| json!({"sku": sku, "quantity": quantity, "unit_cents": 450}))
        .collect();
    Message::new(
        "orders.created",
        json!({"id": "A-1001", "customer": "c-42", "items": items}).to_string(),
    )
}

fn accept_charge() {
    testing::http::respond(Response::new(201, r#"{"id":"ch_1"}"#));
}

fn available_held_sold(sku: &str) -> (u64, usize, usize) {
    let stock: Stock = STOCK.get_json(sku).unwrap().unwrap();
    (stock.available, stock.held.len(), stock.sold.len())
}

fn rejection_code(message: Message) -> String {
    let failure = handle(message).unwrap_err();
    assert!(failure.is_reject(), "{failure:?}");
    failure.problem().code.clone()
}

#[test]
fn two_runs_take_stock_once_and_send_the_same_charge() {
    open_shop();
    let message = order(&[("TEA", 4), ("TEA", 6)]);
    let paid =
        Output::new("paid.orders", r#"{"id":"A-1001","total_cents":4500,"charge_id":"ch_1"}"#);
    for _ in 0..2 {
        accept_charge();
        assert_eq!(handle(message.clone()).unwrap(), paid);
        assert_eq!(available_held_sold("TEA"), (0, 0, 1));
    }
    let requests = testing::http::requests();
    assert_eq!(requests[0], requests[1]);
    assert_eq!(requests[0].body, br#"{"order":"A-1001","customer":"c-42","amount_cents":4500}"#);
    assert!(requests[0].headers.contains(&Header::new("Idempotency-Key", message.id)));
    assert!(requests[0].headers.contains(&Header::new("Authorization", "Bearer test-key")));
}

#[test]
fn the_hold_stays_while_the_charge_is_in_doubt() {
    open_shop();
    let message = order(&[("TEA", 2)]);
    testing::http::no_answer();
    assert!(handle(message.clone()).unwrap_err().is_unavailable());
    testing::http::respond(Response::new(500, ""));
    assert!(handle(message.clone()).unwrap_err().is_retry());
    assert_eq!(available_held_sold("TEA"), (8, 1, 0));
    accept_charge();
    handle(message).unwrap();
    assert_eq!(available_held_sold("TEA"), (8, 0, 1));
}

#[test]
fn a_rerun_after_any_lost_write_ends_right() {
    for (status, expected) in [(201, (8, 0, 1)), (402, (10, 0, 0))] {
        for writes in 0..4 {
            open_shop();
            let message = order(&[("MUG", 2), ("TEA", 2)]);
            for _ in 0..2 {
                testing::http::respond(Response::new(status, r#"{"id":"ch_1"}"#));
            }
            testing::kv::lose_reply_after(writes);
            assert!(handle(message.clone()).unwrap_err().is_unavailable());
            assert_eq!(handle(message).is_ok(), status == 201);
            assert_eq!([available_held_sold("MUG"), available_held_sold("TEA")], [expected; 2]);
        }
    }
}

#[test]
fn a_declined_card_gives_the_stock_back() {
    open_shop();
    testing::http::respond(Response::new(402, ""));
    assert_eq!(rejection_code(order(&[("TEA", 2)])), "card-declined");
    assert_eq!(available_held_sold("TEA"), (10, 0, 0));
}

#[test]
fn an_order_that_cannot_be_filled_takes_and_charges_nothing() {
    open_shop();
    assert_eq!(rejection_code(order(&[("MUG", 1), ("TEA", 11)])), "out-of-stock");
    assert_eq!(rejection_code(order(&[("MUG", 1), ("URN", 1)])), "out-of-stock");
    assert_eq!(rejection_code(order(&[("MUG", 1), ("T E A", 1)])), "invalid-sku");
    assert_eq!(rejection_code(order(&[("MUG", 0)])), "empty-order");
    assert_eq!(available_held_sold("MUG"), (10, 0, 0));
    assert_eq!(STOCK.get("URN").unwrap(), None);
    assert!(testing::http::requests().is_empty());
}

#[test]
fn a_sale_counts_even_if_an_overlapping_run_released_its_hold() {
    open_shop();
    stock::reserve("TEA", 2, "id").unwrap();
    stock::release("TEA", "id").unwrap();
    stock::sell("TEA", 2, "id").unwrap();
    assert_eq!(available_held_sold("TEA"), (8, 0, 1));
}

#[test]
fn what_is_stored_is_bounded() {
    open_shop();
    let held = (0..MAX_HELD).map(|n| (format!("held-{n}"), 1)).collect();
    let sold = (0..MAX_SOLD).map(|n| format!("sold-{n}")).collect();
    STOCK.put_json("TEA", &Stock { available: 10, held, sold }).unwrap();
    assert!(handle(order(&[("TEA", 1)])).unwrap_err().is_unavailable());
    stock::sell("TEA", 1, "held-0").unwrap();
    assert_eq!(available_held_sold("TEA"), (10, MAX_HELD - 1, MAX_SOLD));
}
