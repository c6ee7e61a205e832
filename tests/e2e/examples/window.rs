use super::assert_quotes;

#[test]
fn the_manual_shows_the_plugin_as_it_is() {
    assert_quotes("docs/state.md", "rust,ignore", "plugins/window/src/lib.rs");
    assert_quotes("docs/state.md", "toml", "plugins/window/config.toml");
    assert_quotes("docs/state.md", "toml", "plugins/window/tests/window.toml");
}
