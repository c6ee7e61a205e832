// Packages that people use. They must give the same in Node and in a component.

import { addDays, parseISO } from "date-fns";
import { SignJWT, jwtVerify } from "jose";
import protobuf from "protobufjs";
import { z } from "zod";

import rates from "./rates.json" with { type: "json" };

export async function results() {
  const key = new TextEncoder().encode("k".repeat(32));
  const token = await new SignJWT({ sub: "a" }).setProtectedHeader({ alg: "HS256" }).sign(key);
  const order = z.object({ id: z.coerce.number(), mail: z.email() });
  const { root } = protobuf.parse('syntax = "proto3"; message A { int32 n = 1; }');
  const type = root.lookupType("A");
  return {
    zod: [order.parse({ id: "7", mail: "a@b.de" }), order.safeParse({}).success],
    dates: addDays(parseISO("2030-01-31T12:00:00Z"), 1).toISOString(),
    jose: (await jwtVerify(token, key)).payload,
    protobuf: type.toObject(type.decode(type.encode({ n: 7 }).finish())),
    cp1251: new TextDecoder("windows-1251").decode(Uint8Array.of(0xc4, 0xe0)),
    data: rates.EUR,
  };
}
