//! Databases on a pipeline's page.

use super::Site;
use crate::support::*;

#[test]
fn a_pipelines_page_counts_its_transactions_and_hides_the_url() {
    let database = Postgres::start("");
    let site = Site::new(&(config_of_p("allow.sql = [\"main\"]\nonce = true") + &database.table()));
    site.rig.nats.publish_numbered("in.p", "sql select 1", 3);
    let page = site.wait_for_page("/pipelines/p", "data-label=\"Committed\">3</td>");
    assert_has(&page, "<code>once</code></dt><dd>by id, for 30d");
    assert_lacks(page, PASSWORD);
}
