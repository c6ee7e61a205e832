//! The raw bindings to `wit/handler.wit`.
//!
//! Its records double as the SDK's own types, so that nothing is converted on the way in or out.

#![allow(missing_docs, clippy::too_many_arguments)]

wit_bindgen::generate!({
    world: "plugin",
    additional_derives: [PartialEq, Eq],
    // They hold floats.
    additional_derives_ignore: ["value", "rows"],
    pub_export_macro: true,
    export_macro_name: "export_plugin",
    default_bindings_module: "::caddis_sdk::bindings",
});

/// The outcome for one message, as it crosses to the host.
pub type HostResult = Result<Vec<crate::Output>, caddis::handler::types::Failure>;

/// The `batch-plugin` world, on the same types and imports.
pub mod batch {
    wit_bindgen::generate!({
        world: "batch-plugin",
        with: {
            "caddis:handler/types@0.1.1": crate::bindings::caddis::handler::types,
            "caddis:handler/log@0.1.1": crate::bindings::caddis::handler::log,
            "caddis:handler/config@0.1.1": crate::bindings::caddis::handler::config,
            "caddis:handler/kv@0.1.1": crate::bindings::caddis::handler::kv,
            "caddis:handler/http@0.1.1": crate::bindings::caddis::handler::http,
            "caddis:handler/state@0.1.1": crate::bindings::caddis::handler::state,
            "caddis:handler/timers@0.1.1": crate::bindings::caddis::handler::timers,
            "caddis:handler/sql@0.1.1": crate::bindings::caddis::handler::sql,
            "caddis:handler/requests@0.1.1": crate::bindings::caddis::handler::requests,
        },
        pub_export_macro: true,
        export_macro_name: "export_batch_plugin",
        default_bindings_module: "::caddis_sdk::bindings::batch",
    });
}
