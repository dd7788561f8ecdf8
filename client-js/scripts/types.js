// Prints the types of the API's bodies, given the OpenAPI document on standard input.

import { text } from "node:stream/consumers";
import openapiTS, { astToString } from "openapi-typescript";

const document = JSON.parse(await text(process.stdin));
const types = await openapiTS(
  { ...document, paths: {} },
  { defaultNonNullable: false, emptyObjectsUnknown: true },
);
console.log("// Generated from the OpenAPI document by `./run types`. Do not edit.\n");
process.stdout.write(astToString(types));
