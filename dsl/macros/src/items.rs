//! Signatures, and the items that the attributes go on.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Block, Error, Expr, FnArg, ImplItem, Item, ItemFn, ItemStruct, Pat, ReturnType, Signature, Stmt,
    TraitItem, Type, parse_quote,
};

use crate::body::{Rewriter, traced};
use crate::code;
use crate::control::{block_expr, value_span};
use crate::names::Binding;
use crate::twin::twin;
use crate::types::{Types, is_named, take_comptime};

/// Expansions carry the user's spans, so lints about their style would point at the user's code.
fn quiet_lints() -> Attribute {
    parse_quote!(#[allow(
        unused_mut, unused_parens, unused_braces, unused_labels, unused_imports, unused_unsafe, unreachable_code,
        clippy::style, clippy::complexity, clippy::pedantic, clippy::never_loop
    )])
}

fn refuse_qualifiers(signature: &Signature) -> syn::Result<()> {
    let Signature { constness, asyncness, abi, .. } = signature;
    let qualifiers = quote!(#constness #asyncness #abi);
    match qualifiers.is_empty() {
        true => Ok(()),
        false => Err(Error::new_spanned(qualifiers, "a function that runs on a device cannot be this")),
    }
}

struct StaticLifetimes;

impl VisitMut for StaticLifetimes {
    fn visit_type_reference_mut(&mut self, reference: &mut syn::TypeReference) {
        reference.lifetime = Some(syn::Lifetime::new("'static", reference.and_token.span));
        visit_mut::visit_type_reference_mut(self, reference);
    }
}

/// Whether this crate's build script has asked for kernels without their bodies, as all of them come from a pack. The
/// bodies, in all their types, are most of the kernel library's build.
fn is_untraced() -> bool {
    std::env::var_os("MOSAIC_UNTRACED_CRATE").is_some_and(|name| Some(name) == std::env::var_os("CARGO_CRATE_NAME"))
}

pub fn kernel(options: TokenStream, ItemFn { attrs, vis, mut sig, block }: ItemFn) -> syn::Result<TokenStream> {
    refuse_qualifiers(&sig)?;
    if let ReturnType::Type(_, ty) = &sig.output {
        return Err(Error::new_spanned(ty, "a kernel returns nothing; write its result to a `&mut Tensor`"));
    }
    let mut demands = TokenStream::new();
    let option = syn::meta::parser(|option| {
        let name = option
            .path
            .get_ident()
            .filter(|&name| ["threads", "cluster", "resident", "stages"].iter().any(|own| name == own));
        let name =
            name.ok_or_else(|| option.error("a kernel's options are `threads`, `cluster`, `resident` and `stages`"))?;
        let sizes: Expr = option.value()?.parse()?;
        demands.extend(code!(name.span(), api => #api::require::#name(#sizes);));
        Ok(())
    });
    option.parse2(options)?;

    let mut rewriter = Rewriter::new(Types::default().inside(&sig));
    let (mut setup, mut types) = (TokenStream::new(), Vec::new());
    for input in std::mem::take(&mut sig.inputs) {
        let FnArg::Typed(mut input) = input else { return Err(Error::new_spanned(input, "a kernel takes no `self`")) };
        let is_comptime = take_comptime(&mut input.attrs);
        let is_value = !is_comptime && rewriter.types.is_scalar(&input.ty);
        let bound = rewriter.bind_parameter(&mut input.pat, Some(&input.ty), [is_comptime, is_value], 0);
        if is_comptime {
            sig.inputs.push(FnArg::Typed(input));
        } else {
            StaticLifetimes.visit_type_mut(&mut input.ty);
            let (pattern, ty, declared) = (input.pat, input.ty, rewriter.fresh("parameter"));
            let name = if let Pat::Ident(name) = &*pattern { name.ident.to_string() } else { types.len().to_string() };
            setup.extend(code!(ty.span(), api =>
                let mut #declared = <#ty as #api::Param>::declare(#name);
                let #pattern = <#ty as #api::Param>::lend(&mut #declared);
            ));
            types.push(ty);
        }
        setup.extend(bound);
    }
    let body = rewriter.function_body(&block_expr(&block), Some(&mut ReturnType::Default));
    let (name, lints, span) = (sig.ident.to_string().replace("r#", ""), quiet_lints(), sig.ident.span());
    sig.output = syn::parse2(code!(span, api => -> #api::KernelDef<(#(#types,)*)>))?;
    if is_untraced() {
        return Ok(code!(span, api => #(#attrs)* #lints #vis #sig { #api::KernelDef::__untraced(#name) }));
    }
    Ok(code!(span, api =>
        #(#attrs)* #lints #vis #sig {
            #api::KernelDef::__trace(#name, || { #demands #setup #body })
        }
    ))
}

pub fn device(options: TokenStream, mut item: Item) -> syn::Result<TokenStream> {
    let mut host = TokenStream::new();
    let option = syn::meta::parser(|option| match &item {
        Item::Struct(item) if option.path.is_ident("host") => {
            host = twin(&option.value()?.parse()?, item)?;
            Ok(())
        }
        _ => Err(option.error("`#[device]` has one option, `host = Name`, which is for a struct")),
    });
    option.parse2(options)?;
    let none = Types::default();
    match &mut item {
        Item::Fn(item) => function(&none, &mut item.attrs, &mut item.sig, Some(&mut item.block))?,
        Item::Struct(item) => return Ok(structure(item).into_iter().chain(host).collect()),
        Item::Impl(block) => {
            let mut types = none.with(&block.generics);
            let reads =
                |receiver: &syn::Receiver| !matches!(&*receiver.ty, Type::Reference(to) if to.mutability.is_some());
            types.reading_methods.extend(block.items.iter().filter_map(|item| match item {
                ImplItem::Fn(item) if item.sig.receiver().is_some_and(reads) => Some(item.sig.ident.clone()),
                _ => None,
            }));
            for item in &mut block.items {
                if let ImplItem::Fn(item) = item {
                    function(&types, &mut item.attrs, &mut item.sig, Some(&mut item.block))?;
                }
            }
        }
        Item::Trait(block) => {
            for item in &mut block.items {
                if let TraitItem::Fn(item) = item {
                    function(&Types::of_trait(&block.generics), &mut item.attrs, &mut item.sig, item.default.as_mut())?;
                }
            }
        }
        other => {
            return Err(Error::new(other.span(), "`#[device]` goes on a function, a struct, an `impl` or a trait"));
        }
    }
    Ok(item.into_token_stream())
}

fn function(
    outer: &Types,
    attributes: &mut Vec<Attribute>,
    signature: &mut Signature,
    block: Option<&mut Block>,
) -> syn::Result<()> {
    if take_comptime(attributes) {
        return Ok(());
    }
    refuse_qualifiers(signature)?;
    let types = outer.inside(signature);
    let mut rewriter = Rewriter::new(types.clone());
    let (mut setup, mut write_back) = (TokenStream::new(), TokenStream::new());
    for input in &mut signature.inputs {
        let input = match input {
            FnArg::Typed(input) => input,
            FnArg::Receiver(receiver) => {
                setup.extend(rewriter.bind_receiver(receiver));
                continue;
            }
        };
        let (span, written, is_comptime) = (input.ty.span(), input.ty.clone(), take_comptime(&mut input.attrs));
        let is_lifted = !is_comptime && types.lift(&mut input.ty);
        let (lifted, mut pattern) = (input.ty.clone(), (*input.pat).clone());
        let mut bound = rewriter.bind_parameter(&mut pattern, Some(&lifted), [is_comptime, is_lifted], 0);
        match (&*lifted, &pattern) {
            (Type::Reference(to), Pat::Ident(name))
                if to.mutability.is_some() && (is_lifted || is_named(&to.elem, "Val")) =>
            {
                let (name, target) = (&name.ident, rewriter.fresh("target"));
                setup.extend(std::mem::take(&mut bound));
                setup.extend(code!(span, api => let #target = #name; let mut #name = #api::Var::new(*#target);));
                write_back.extend(code!(span, api => #api::assign(#target, #name.get());));
                rewriter.names.iter_mut().filter(|it| it.ident == *name).for_each(|it| it.binding = Binding::Borrowed);
            }
            (Type::Reference(_), _) => {}
            _ if is_lifted => {
                let name = match &pattern {
                    Pat::Ident(name) => name.ident.clone(),
                    _ => rewriter.fresh("argument"),
                };
                let (ty, value) = match types.is_scalar(&written) {
                    true => (code!(span, api => impl #api::IntoVal<#written>), code!(span, api => #api::val(#name))),
                    false => (code!(span, api => impl #api::IntoTraced<Traced = #lifted>), traced(span, &name)),
                };
                setup.extend(quote!(let #pattern: #lifted = #value;));
                (*input.pat, *input.ty) = (Pat::Verbatim(quote!(#name)), Type::Verbatim(ty));
            }
            _ => {}
        }
        setup.extend(bound);
    }
    match (block, &mut signature.output) {
        (Some(block), output) => {
            let (body, result) = (
                rewriter.function_body(&block_expr(block), Some(output)),
                rewriter.fresh_at("result", value_span(&block_expr(block))),
            );
            block.stmts =
                vec![Stmt::Expr(Expr::Verbatim(quote!(#setup let #result = { #body }; #write_back #result)), None)];
            attributes.push(quiet_lints());
        }
        (None, ReturnType::Type(_, ty)) => drop(types.lift(ty)),
        (None, ReturnType::Default) => {}
    }
    Ok(())
}

/// Lets a watch look into each field in the best way that its type allows.
fn state(item: &ItemStruct) -> TokenStream {
    let (name, (parameters, arguments, bounds)) = (&item.ident, item.generics.split_for_impl());
    let (members, span): (Vec<_>, _) = (item.fields.members().collect(), proc_macro2::Span::call_site());
    let eye = |member| code!(span, api => #api::ByState::of_type(#api::type_of(&self.#member)).eye());
    let eyes: Vec<TokenStream> = members.iter().map(eye).collect();
    code!(span, api =>
        impl #parameters #api::State for #name #arguments #bounds {
            fn look(&self, _look: &mut #api::Look) {
                #((#eyes.look)(&self.#members, _look);)*
            }

            fn rewrite(&mut self, _visitor: &mut dyn ::core::ops::FnMut(&mut #api::Value)) {
                #((#eyes.rewrite)(&mut self.#members, _visitor);)*
            }
        }
    )
}

/// A struct with a `Var` or a `#[comptime]` field is not a value, and gets only its field types lifted.
fn structure(item: &mut ItemStruct) -> TokenStream {
    let (types, mut is_value) = (Types::default().with(&item.generics), true);
    for field in &mut item.fields {
        let is_comptime = take_comptime(&mut field.attrs);
        is_value &= !is_comptime && !is_named(&field.ty, "Var");
        if !is_comptime {
            types.lift(&mut field.ty);
        }
    }
    let state = state(item);
    if !is_value {
        return quote!(#item #state);
    }
    let (name, members, mut generics) = (&item.ident, item.fields.members(), item.generics.clone());
    for ty in item.fields.iter().map(|field| &field.ty) {
        let bound = code!(ty.span(), api => #api::Traced);
        generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
    }
    generics
        .make_where_clause()
        .predicates
        .extend(syn::parse2::<syn::WherePredicate>(quote_spanned!(name.span()=> Self: ::core::clone::Clone)));
    let (parameters, arguments, bounds) = generics.split_for_impl();
    code!(proc_macro2::Span::call_site(), api =>
        #item
        #state

        impl #parameters #api::Traced for #name #arguments #bounds {
            fn visit(&mut self, _visitor: &mut dyn ::core::ops::FnMut(&mut #api::Value)) {
                #(#api::Traced::visit(&mut self.#members, _visitor);)*
            }
        }

        impl #parameters #api::IntoTraced for #name #arguments #bounds {
            type Traced = Self;

            fn into_traced(self) -> Self {
                self
            }
        }
    )
}
