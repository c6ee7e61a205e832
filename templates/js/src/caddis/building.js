// Removes the fake, or a call at a handler's top level would build its answer into the component.

import { install } from "./host.js";
import "./testing.js";

install(undefined);
