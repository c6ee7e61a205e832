//! The `#[handler]` attribute. Use it through `caddis-sdk`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, FnArg, Item, ReturnType, Signature, Type};

/// Exports a function as the crate's one message handler, and leaves it callable from tests.
#[proc_macro_attribute]
pub fn handler(
    arguments: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    let item = TokenStream::from(item);
    // The item is kept after a mistake too, so that its callers raise no further errors.
    let export = export(arguments.into(), item.clone()).unwrap_or_else(Error::into_compile_error);
    quote!(#item #export).into()
}

fn export(arguments: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    if !arguments.is_empty() {
        return Err(Error::new_spanned(arguments, "`#[handler]` takes no arguments"));
    }
    let function = match syn::parse2(item)? {
        Item::Fn(function) => function,
        other => return Err(Error::new_spanned(other, "`#[handler]` goes on a function")),
    };
    let (parameter, returned) = parameter_and_return_types(&function.sig)?;
    let name = &function.sig.ident;
    // These spans put a type error on the author's signature and not on the attribute.
    let message = quote_spanned!(parameter.span()=> __caddis_message);
    let call = quote_spanned!(returned.span()=> ::caddis_sdk::HandlerResult::into_outputs(#name(#message)));
    let interface = quote!(::caddis_sdk::bindings::exports::caddis::handler::handler);

    Ok(quote! {
        const _: () = {
            struct __CaddisHandler;

            impl #interface::Guest for __CaddisHandler {
                fn handle(#message: ::caddis_sdk::Message) -> ::caddis_sdk::bindings::HostResult {
                    #call.map_err(::core::convert::Into::into)
                }
            }

            // Native linkers refuse a component's export names.
            #[cfg(target_arch = "wasm32")]
            ::caddis_sdk::bindings::export_plugin!(__CaddisHandler);

            // Keeps the handler from counting as dead code in a native build.
            let _ = <__CaddisHandler as #interface::Guest>::handle;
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
            return Err(Error::new(span, "a handler takes one parameter: `message: Message`"));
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
            let error = export(arguments.parse().unwrap(), item.parse().unwrap()).unwrap_err();
            assert!(error.to_string().contains(expected), "{item}: {error}");
        }
    }
}
