//! The `#[handler]` and `#[batch_handler]` attributes. Use them through `caddis-sdk`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, FnArg, Item, ItemFn, ReturnType, Signature, Type, parse_quote};

#[derive(Clone, Copy)]
enum World {
    Single,
    Batch,
}

/// Exports a function as the crate's one message handler, and leaves it callable from tests.
#[proc_macro_attribute]
pub fn handler(
    arguments: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    expand(World::Single, arguments.into(), item.into()).into()
}

/// Exports a function as the crate's one handler of batches, and leaves it callable from tests.
#[proc_macro_attribute]
pub fn batch_handler(
    arguments: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    expand(World::Batch, arguments.into(), item.into()).into()
}

fn expand(world: World, arguments: TokenStream, item: TokenStream) -> TokenStream {
    // The item is kept after a mistake too, so that its callers raise no further errors.
    export(world, arguments, item.clone()).unwrap_or_else(|mistake| {
        let mistake = mistake.into_compile_error();
        quote!(#item #mistake)
    })
}

/// The scope is in the function itself, so that it holds when a test or another handler calls it.
fn with_number_scope(world: World, mut function: ItemFn) -> ItemFn {
    let Some(FnArg::Typed(parameter)) = function.sig.inputs.first_mut() else { return function };
    let input = quote_spanned!(parameter.ty.span()=> __caddis_input);
    let pattern = std::mem::replace(&mut *parameter.pat, parse_quote!(#input));
    let batch = match world {
        World::Single => quote!(::core::option::Option::None),
        World::Batch => quote!(::core::option::Option::Some(#input.len())),
    };
    let start = [
        parse_quote!(let __caddis_scope = ::caddis_sdk::NumberScope::begin(#batch);),
        parse_quote!(let #pattern = #input;),
    ];
    function.block.stmts.splice(..0, start);
    function
}

fn export(world: World, arguments: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    if !arguments.is_empty() {
        return Err(Error::new_spanned(arguments, "this attribute takes no arguments"));
    }
    let function = match syn::parse2(item)? {
        Item::Fn(function) => function,
        other => return Err(Error::new_spanned(other, "this attribute goes on a function")),
    };
    let (parameter, returned) = parameter_and_return_types(&function.sig)?;
    let name = &function.sig.ident;
    // These spans put a type error on the author's signature and not on the attribute.
    let input = quote_spanned!(parameter.span()=> __caddis_input);
    let bindings = quote!(::caddis_sdk::bindings);
    let (interface, export, method, definition) = match world {
        World::Single => {
            let call = quote_spanned!(returned.span()=> ::caddis_sdk::HandlerResult::into_outputs(#name(#input)));
            let definition = quote! {
                (#input: ::caddis_sdk::Message) -> #bindings::HostResult {
                    ::core::result::Result::Ok(#call?)
                }
            };
            (
                quote!(exports::caddis::handler::handler),
                quote!(export_plugin),
                quote!(handle),
                definition,
            )
        }
        World::Batch => {
            let call = quote_spanned!(returned.span()=> ::caddis_sdk::BatchResult::into_host_results(results, count));
            let definition = quote! {
                (#input: ::std::vec::Vec<::caddis_sdk::Message>) -> ::std::vec::Vec<#bindings::HostResult> {
                    let count = #input.len();
                    let results = #name(#input);
                    #call
                }
            };
            let interface = quote!(batch::exports::caddis::handler::batch_handler);
            (interface, quote!(batch::export_batch_plugin), quote!(handle_batch), definition)
        }
    };

    let function = with_number_scope(world, function);
    Ok(quote! {
        #function

        const _: () = {
            struct __CaddisHandler;

            impl #bindings::#interface::Guest for __CaddisHandler {
                fn #method #definition
            }

            // Native linkers refuse a component's export names.
            #[cfg(target_arch = "wasm32")]
            #bindings::#export!(__CaddisHandler);

            // Keeps the handler from counting as dead code in a native build.
            let _ = <__CaddisHandler as #bindings::#interface::Guest>::#method;
        };
    })
}

fn parameter_and_return_types(signature: &Signature) -> syn::Result<(&Type, &Type)> {
    if let Some(token) = signature.asyncness {
        return Err(Error::new_spanned(
            token,
            "a handler cannot be `async`: `kv` and `http` calls simply block",
        ));
    }
    if let Some(token) = signature.unsafety {
        return Err(Error::new_spanned(token, "a handler cannot be `unsafe`"));
    }
    if !signature.generics.params.is_empty() {
        return Err(Error::new_spanned(&signature.generics, "a handler cannot be generic"));
    }
    let parameter = match signature.inputs.first() {
        Some(FnArg::Typed(parameter)) if signature.inputs.len() == 1 => &parameter.ty,
        _ => {
            let span = signature.paren_token.span.join();
            return Err(Error::new(
                span,
                "a handler takes one parameter: a `Message`, or a `Vec` of them for a batch",
            ));
        }
    };
    match &signature.output {
        ReturnType::Type(_, returned) => Ok((parameter, returned)),
        ReturnType::Default => Err(Error::new_spanned(
            signature,
            "a handler returns a `caddis_sdk::Result`, such as `Result<()>`",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_misuse_is_named() {
        for (arguments, item, expected) in [
            ("batch", "fn f(m: Message) -> Result<()> {}", "takes no arguments"),
            ("", "struct Handler;", "goes on a function"),
            ("", "async fn f(m: Message) -> Result<()> {}", "cannot be `async`"),
            ("", "unsafe fn f(m: Message) -> Result<()> {}", "cannot be `unsafe`"),
            ("", "fn f<T>(m: T) -> Result<()> {}", "cannot be generic"),
            ("", "fn f() -> Result<()> {}", "one parameter"),
            ("", "fn f(&self) -> Result<()> {}", "one parameter"),
            ("", "fn f(m: Message, n: u8) -> Result<()> {}", "one parameter"),
            ("", "fn f(m: Message) {}", "returns a `caddis_sdk::Result`"),
        ] {
            let error = export(World::Single, arguments.parse().unwrap(), item.parse().unwrap())
                .unwrap_err();
            assert!(error.to_string().contains(expected), "{item}: {error}");
        }
    }
}
