//! What operators ask and do, apart from how it is shown.

pub mod check;
pub mod dead_letters;
pub mod publish;
pub mod status;
