//! The host's twin of a struct, for `#[device(host = Name)]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::ToTokens;
use syn::spanned::Spanned;
use syn::{Error, ItemStruct, Type};

use crate::code;
use crate::types::{Types, take_comptime};

/// The twin `host` of `item`, and what lets a launch pass one for the other.
pub fn twin(host: &Ident, item: &ItemStruct) -> syn::Result<TokenStream> {
    if !item.generics.params.is_empty() {
        return Err(Error::new_spanned(&item.generics, "a struct with a twin on the host cannot be generic"));
    }
    let (mut twin, mut types) = (ItemStruct { ident: host.clone(), attrs: Vec::new(), ..item.clone() }, Vec::new());
    for field in &mut twin.fields {
        if take_comptime(&mut field.attrs) {
            return Err(Error::new_spanned(field, "a struct with a twin on the host has no comptime field"));
        }
        field.attrs.retain(|attribute| attribute.path().is_ident("doc"));
        let mut ty = field.ty.clone();
        let is_numbers = Types::default().lift(&mut ty);
        let plain = code!(field.ty.span(), api => <#ty as #api::Plain>);
        if !is_numbers {
            field.ty = Type::Verbatim(code!(field.ty.span(), _api => #plain::Host));
        }
        types.push(plain);
    }
    let (name, members) = (&item.ident, Vec::from_iter(item.fields.members()));
    let labels = members.iter().map(|member| member.to_token_stream().to_string());
    let doc = format!("[`{name}`] as the host has it.");
    Ok(code!(Span::call_site(), api =>
        #[doc = #doc]
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[repr(C)]
        #twin

        impl #api::Plain for #name {
            type Host = #host;

            fn list_fields(_name: &str, _offset: usize, _fields: &mut ::std::vec::Vec<#api::PlainField>) {
                #(#types::list_fields(
                    &::std::format!("{}.{}", _name, #labels),
                    _offset + ::core::mem::offset_of!(#host, #members),
                    _fields,
                );)*
            }

            fn from_values(_next: &mut dyn ::core::ops::FnMut() -> #api::Value) -> Self {
                Self { #(#members: #types::from_values(_next),)* }
            }

            fn host_to_bits(_host: &#host, _take: &mut dyn ::core::ops::FnMut(::mosaic::DType, u64)) {
                #(#types::host_to_bits(&_host.#members, _take);)*
            }

            fn host_from_bits(_next: &mut dyn ::core::ops::FnMut() -> u64) -> #host {
                #host { #(#members: #types::host_from_bits(_next),)* }
            }
        }

        impl #api::Param for #name {
            type Declared = Self;
            type Lent<'a> = Self;

            fn declare(name: &str) -> Self {
                #api::plain_parameter(name)
            }

            fn lend(declared: &mut Self) -> Self {
                ::core::clone::Clone::clone(declared)
            }
        }

        impl ::mosaic::Argument<#name> for #host {
            type Held = Self;

            fn hold(self, _: &::mosaic::runtime::Stream) -> ::mosaic::runtime::Result<Self> {
                ::core::result::Result::Ok(self)
            }

            fn plan<'a>(self, list: &mut ::mosaic::PlannedArgs<'a>) where Self: 'a {
                list.push_struct::<#name>(&self);
            }

            fn push<'a>(held: &'a mut Self, list: &mut ::mosaic::ArgList<'a>) {
                list.push_struct::<#name>(held);
            }
        }
    ))
}
