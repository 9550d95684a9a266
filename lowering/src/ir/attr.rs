use std::fmt;

use super::strings::{bytes, collect, string_ref};
use super::{Cx, Type};

handle!(
    /// An attribute. Each accessor gives `None` for an attribute of another kind.
    Attr(MlirAttribute)
);

impl Attr {
    pub fn is_unit(self) -> bool {
        ffi!(mlirAttributeIsAUnit(self.0))
    }

    pub fn int(self) -> Option<i64> {
        if !ffi!(mlirAttributeIsAInteger(self.0)) {
            return None;
        }
        match Type(ffi!(mlirAttributeGetType(self.0))).int_width() {
            Some(1) => Some(ffi!(mlirIntegerAttrGetValueUInt(self.0)) as i64),
            Some(65..) => None,
            _ => Some(ffi!(mlirIntegerAttrGetValueSInt(self.0))),
        }
    }

    /// Whether it is the integer 0 or the float 0.0.
    pub fn is_zero(self) -> bool {
        self.int() == Some(0)
            || ffi!(mlirAttributeIsAFloat(self.0)) && ffi!(mlirFloatAttrGetValueDouble(self.0)).to_bits() == 0
    }

    /// The one value that a dense constant repeats.
    pub fn splat(self) -> Option<Self> {
        let is_splat = ffi!(mlirAttributeIsADenseElements(self.0)) && ffi!(mlirDenseElementsAttrIsSplat(self.0));
        is_splat.then(|| Self(ffi!(mlirDenseElementsAttrGetSplatValue(self.0))))
    }

    pub fn string(self) -> Option<String> {
        ffi!(mlirAttributeIsAString(self.0)).then(|| text(ffi!(mlirStringAttrGetValue(self.0))))
    }

    pub fn ty(self) -> Option<Type> {
        ffi!(mlirAttributeIsAType(self.0)).then(|| Type(ffi!(mlirTypeAttrGetValue(self.0))))
    }

    /// The outermost and the innermost name of a symbol reference, which are the same for a flat one.
    pub fn symbol(self) -> Option<(String, String)> {
        ffi!(mlirAttributeIsASymbolRef(self.0)).then(|| {
            (
                text(ffi!(mlirSymbolRefAttrGetRootReference(self.0))),
                text(ffi!(mlirSymbolRefAttrGetLeafReference(self.0))),
            )
        })
    }

    pub fn elements(self) -> Option<Vec<Self>> {
        ffi!(mlirAttributeIsAArray(self.0)).then(|| {
            (0..ffi!(mlirArrayAttrGetNumElements(self.0)))
                .map(|at| Self(ffi!(mlirArrayAttrGetElement(self.0, at))))
                .collect()
        })
    }

    /// The numbers of an `array<i32: ..>`, an `array<i64: ..>` or a `[..]` of integers.
    pub fn ints(self) -> Option<Vec<i64>> {
        let indices = || 0..ffi!(mlirDenseArrayGetNumElements(self.0));
        if ffi!(mlirAttributeIsADenseI32Array(self.0)) {
            Some(indices().map(|at| ffi!(mlirDenseI32ArrayGetElement(self.0, at)).into()).collect())
        } else if ffi!(mlirAttributeIsADenseI64Array(self.0)) {
            Some(indices().map(|at| ffi!(mlirDenseI64ArrayGetElement(self.0, at))).collect())
        } else {
            self.elements()?.into_iter().map(Self::int).collect()
        }
    }

    /// An entry of a dictionary.
    pub fn get(self, name: &str) -> Option<Self> {
        let is_dictionary = ffi!(mlirAttributeIsADictionary(self.0));
        is_dictionary.then(|| Self::non_null(ffi!(mlirDictionaryAttrGetElementByName(self.0, string_ref(name)))))?
    }

    /// The last word of its spelling, which for a dialect's enum is the case: `add` in `#gpu<all_reduce_op add>`.
    pub fn case(self) -> String {
        let spelling = self.to_string();
        spelling.trim_end_matches('>').rsplit(['<', ' ']).next().unwrap_or_default().to_owned()
    }
}

fn text(string: mlir_sys::MlirStringRef) -> String {
    String::from_utf8_lossy(bytes(string)).into_owned()
}

impl Cx {
    pub fn int_attr(&self, ty: Type, value: i64) -> Attr {
        Attr(ffi!(mlirIntegerAttrGet(ty.0, value)))
    }

    pub fn float_attr(&self, ty: Type, value: f64) -> Attr {
        Attr(ffi!(mlirFloatAttrDoubleGet(self.raw(), ty.0, value)))
    }

    pub fn string_attr(&self, value: &str) -> Attr {
        Attr(ffi!(mlirStringAttrGet(self.raw(), string_ref(value))))
    }

    pub fn symbol_attr(&self, name: &str) -> Attr {
        Attr(ffi!(mlirFlatSymbolRefAttrGet(self.raw(), string_ref(name))))
    }

    pub fn type_attr(&self, ty: Type) -> Attr {
        Attr(ffi!(mlirTypeAttrGet(ty.0)))
    }

    pub fn array_attr(&self, elements: &[Attr]) -> Attr {
        Attr(ffi!(mlirArrayAttrGet(self.raw(), elements.len() as isize, elements.as_ptr().cast())))
    }

    /// A dictionary without the entries of these names.
    pub fn without(&self, dictionary: Attr, names: &[&str]) -> Attr {
        if names.iter().all(|name| dictionary.get(name).is_none()) {
            return dictionary;
        }
        let kept: Vec<_> = (0..ffi!(mlirDictionaryAttrGetNumElements(dictionary.0)))
            .map(|at| ffi!(mlirDictionaryAttrGetElement(dictionary.0, at)))
            .filter(|entry| !names.contains(&text(ffi!(mlirIdentifierStr(entry.name))).as_str()))
            .collect();
        Attr(ffi!(mlirDictionaryAttrGet(self.raw(), kept.len() as isize, kept.as_ptr())))
    }

    pub fn i32_array_attr(&self, values: &[i32]) -> Attr {
        Attr(ffi!(mlirDenseI32ArrayGet(self.raw(), values.len() as isize, values.as_ptr())))
    }

    pub fn i64_array_attr(&self, values: &[i64]) -> Attr {
        Attr(ffi!(mlirDenseI64ArrayGet(self.raw(), values.len() as isize, values.as_ptr())))
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&collect(|callback, data| ffi!(mlirAttributePrint(self.0, callback, data))))
    }
}
