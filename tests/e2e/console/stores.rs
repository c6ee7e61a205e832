//! State and timers on a pipeline's page.

use super::Site;
use crate::support::*;

#[test]
fn a_pipelines_page_counts_its_keys_and_timers() {
    let settings = "order.key = \"subject\"\nstate = true\ntimers.max_bytes = \"1MiB\"";
    let site = Site::new(&(config_of_p(settings) + &pipeline("plain", "")));
    site.rig.nats.publish_numbered("in.p", "add 1; remind +3600000", 3);
    let page = site.wait_for_page("/pipelines/p", "<dt>Timers set</dt><dd>3</dd>");
    assert_has(&page, "<dt>Keys with state</dt><dd>1</dd>");
    assert_has(&page, "<dt>Store of timers</dt><dd>0% full</dd>");
    assert_lacks(site.get("/pipelines/plain").text(), "State and timers");
}
